"""Sorts run records into setups, whose rows are comparable, and rows, which differ by seed."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import fmean, stdev
from typing import TypeVar

from bench.thesis.finished import settings_of
from bench.thesis.settings import METHODS, RATES, Settings, digest
from bench.thesis.store import Record

Key = TypeVar("Key")
Rows = dict[Settings, list[Record]]


def grouped(records: Iterable[Record], key: Callable[[Record], Key]) -> dict[Key, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return dict(groups)


def setup_of(record: Record) -> str:
    s = settings_of(record)
    model = f"small (width {s.width})" if s.model == "small" else s.model
    return (
        f"{model}, {s.recipe}, {s.epochs} epochs, batch {s.batch}, {s.precision}, "
        f"{s.dataset} {record['fingerprint'][:8]} "
        f"({s.train_size or 'all other'} images to train, {s.validation_size} to validate)"
    )


def rows_of(records: Iterable[Record]) -> Rows:
    rows = grouped(records, lambda record: replace(settings_of(record), seed=0))
    order = sorted(rows, key=lambda s: (METHODS.index(s.method), s.decay, s.strength, s.bounds))
    return {settings: rows[settings] for settings in order}


def measurements(records: Iterable[Record], kind: str) -> list[list[Record]]:
    """Each run's record with one measurement under `kind`, in lists that share their options."""
    single = (record | {kind: found} for record in records for found in record[kind])
    return list(grouped(single, lambda record: digest(record[kind]["options"])).values())


def label_of(s: Settings) -> str:
    """The method, its coefficients, and whatever else is not as usual."""
    end = f" to {s.final_strength:g}" if s.final_strength else ""
    words = [] if s.method == "decay" else [f"{s.method} {s.strength:g}{end}"]
    words.append(f"decay {s.decay:g}")
    unusual = {
        f"bounds {s.bounds[0]:g} to {s.bounds[1]:g}": s.bounds != Settings.bounds,
        s.weighting: s.weighting != Settings.weighting,
        "with classifier": s.classifier,
        f"{s.init} start": s.init != Settings.init,
        f"rate {s.rate:g}": s.rate != RATES[s.recipe],
    }
    return ", ".join(words + [word for word, shown in unusual.items() if shown])


def spread(values: Iterable[float | None], digits: int = 2) -> str:
    """The mean ± the sample standard deviation."""
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return f"{known[0]:.{digits}f}" if known else ""
    return f"{fmean(known):.{digits}f} ± {stdev(known):.{digits}f}"
