// Schedules a model's layers on the threads. Compiled once per instruction set, as FK_BUILD.
//
// A unit is one group, or as many groups as fill a method's vectors. Large units run
// one after another with all threads on each; small ones run side by side, one to a thread. No sum
// depends on the schedule, so results are equal to the bit for any number of threads.
//
// A layer's ceiling and scale couple its units. So that units need not wait for each other, the
// scale is measured before any of them runs, and their gradient is amended after all have.
#ifdef _OPENMP
#include <omp.h>
#endif

#include "direct.h"
#include "spectral.h"
#include "tiled.h"

namespace fk::cpu {
namespace {

constexpr double THREADED_COST = 4e4;  // cycles below which waking threads does not pay
constexpr double WATCHED_COST = 1e7;
constexpr Index SOLO_BYTES = 8 << 20;  // the most shared memory that each thread may duplicate

template <class Real, class Body>
void with_method(const Context<Real>& context, Arena& shared, Arena& own, Body body) {
  if (context.method.kind == TILED) body(Tiled<Real>(context, shared, own));
  else if (context.method.kind == SPECTRAL) body(Spectral<Real>(context, shared, own));
  else body(Direct<Real>(context, shared, own));
}

struct Needs {
  Index units, shared, own, signs;
};

template <class Real>
Needs needs_of(const Problem& problem, Index i) {
  Arena shared, own;
  Index units = 0, signs = 0;
  with_method(Context<Real>{problem, problem.layers[i], problem.methods[i]}, shared, own,
              [&](auto&& method) { units = method.units(), signs = method.sign_bytes(); });
  return {units, shared.used, own.used, units * signs};
}

struct Note {
  double mean_diagonal, value;
};

template <class Real>
struct Schedule {
  const Problem& problem;
  int threads;
  double cost = 0;
  Index shared = 0, own = 0;  // bytes for the team, and for each thread
  const Index notes;          // and for a Note on each layer

  Schedule(const Problem& problem, int most)
      : problem(problem), notes(round_up(problem.layer_count * sizeof(Note), CACHE_LINE)) {
    for (Index i = 0; i < problem.layer_count; ++i) cost += problem.methods[i].cost;
    threads = cost < THREADED_COST ? 1 : most;
    for (Index i = 0; i < problem.layer_count; ++i) {
      const Needs needs = needs_of<Real>(problem, i);
      const bool alone = solo(i, needs);
      shared = max(shared, alone ? 0 : needs.shared);
      own = max(own, needs.own + (alone ? needs.shared : 0));
    }
  }

  bool solo(Index i, const Needs& needs) const {
    const double unit_cost = problem.methods[i].cost / double(needs.units);
    return needs.shared <= SOLO_BYTES &&
           (unit_cost * 3 * threads <= cost || unit_cost < 4 * THREADED_COST);
  }
};

template <class Real>
bool run_as(const Problem& problem, const Call& call) {
  const Schedule<Real> schedule(problem, call.threads);
  Buffers<Real> buffers;
  std::memcpy(&buffers, call.buffers, sizeof buffers);
  Index tickets = 0;  // of the solo units, over all layers
  std::atomic<bool> ended = false;
  // A call of a few milliseconds is spared the clock.
  const auto interrupted = schedule.cost > WATCHED_COST ? call.interrupted : nullptr;
  Note* const notes = reinterpret_cast<Note*>(call.workspace);
  char* const shared_memory = call.workspace + schedule.notes;

  const auto context_of = [&](Index i, double mean_diagonal) {
    const auto* weight = reinterpret_cast<const Real*>(call.weights[i]);
    return Context<Real>{problem, problem.layers[i], problem.methods[i], weight,
                         buffers, call.strength,     mean_diagonal,      call.signs};
  };
  const auto coupled = [&](Index i) {
    const LayerRecord& layer = problem.layers[i];
    return buffers.gradient && layer.gradient_start >= 0 && (layer.ceiling || layer.follows) &&
           layer.groups > 1 && needs_of<Real>(problem, i).units > 1;
  };
  const auto measure = [&](Index i) {
    const bool needed = problem.layers[i].follows && coupled(i);
    notes[i].mean_diagonal = needed ? context_of(i, 0).measure_mean_diagonal() : 0;
  };
  const auto finish = [&](Index i) {
    const Context<Real> context = context_of(i, 0);
    const Term<double> term = context.summary().term;
    buffers.penalties[i] = Real(term.penalty), notes[i].value = term.value;
    if (coupled(i) && !buffers.coefficients) context.amend(term);
  };
  // Only coupled layers make those two worth the threads' barriers, which cost a tiny model 7%.
  bool together = false;
  for (Index i = 0; i < problem.layer_count; ++i) together = together || coupled(i);

  const auto work = [&](int thread, int threads) {
    Watch watch{ended, thread ? nullptr : interrupted};
    const Team all{threads, watch};
    if (together) all.each(problem.layer_count, measure);
    char* const own_memory = shared_memory + schedule.shared + thread * schedule.own;
    for (const bool alone : {false, true}) {
      Index first = 0, ticket = alone ? __atomic_fetch_add(&tickets, 1, __ATOMIC_RELAXED) : 0;
      for (Index place = 0; place < problem.layer_count; ++place) {
        const Index i = problem.order[place];
        const Needs needs = needs_of<Real>(problem, i);
        if (schedule.solo(i, needs) != alone) continue;
        const Context<Real> context = context_of(i, together ? notes[i].mean_diagonal : 0);
        Arena shared{alone ? own_memory + needs.own : shared_memory}, own{own_memory};
        with_method(context, shared, own, [&](auto&& method) {
          while (ticket < first + needs.units) {
            method.run(ticket - first, Team{alone ? 1 : threads, watch});
            ticket = alone ? __atomic_fetch_add(&tickets, 1, __ATOMIC_RELAXED) : ticket + 1;
          }
        });
        first += needs.units;
      }
    }
    if (together) all.wait(), all.each(problem.layer_count, finish);
  };

#ifdef _OPENMP
  // The team is torch's own: a num_threads clause would make the runtime resize its pool.
#pragma omp parallel if (schedule.threads > 1 && omp_get_max_threads() <= schedule.threads)
  work(omp_get_thread_num(), omp_get_num_threads());
#else
  work(0, 1);
#endif
  if (ended) return false;
  for (Index i = 0; !together && i < problem.layer_count; ++i) finish(i);
  double total = 0;
  for (Index i = 0; i < problem.layer_count; ++i) total += notes[i].value;
  *buffers.total = Real(total);
  return true;
}

Needs needs(const Problem& problem, Index i) {
  return problem.wide ? needs_of<double>(problem, i) : needs_of<float>(problem, i);
}

Index layer_workspace(const Problem& problem, Index i) {
  const Needs layer = needs(problem, i);
  return layer.shared + layer.own;
}

Index sign_bytes(const Problem& problem) { return needs(problem, 0).signs; }

Index workspace(const Problem& problem, int threads) {
  const auto bytes = [](const auto& plan) {
    return plan.notes + plan.shared + plan.threads * plan.own;
  };
  return problem.wide ? bytes(Schedule<double>(problem, threads))
                      : bytes(Schedule<float>(problem, threads));
}

bool run(const Problem& problem, const Call& call) {
  return problem.wide ? run_as<double>(problem, call) : run_as<float>(problem, call);
}

}  // namespace

const Build FK_BUILD = {layer_workspace, workspace, sign_bytes, multiplies_pairs, run};

}  // namespace fk::cpu
