// The records of backends/gpu/items.py, which describes the kinds of item, and one launch's
// arguments.
#pragma once

#include "../plan.h"

namespace fk::gpu {

enum Kind : int {
  PACK,
  RESCALE,
  GRAM_PART,
  GRAM_SUM,
  GRAM,
  NARROW_PACK,
  NARROW_GRAM,
  RADIUS,
  HINGE,
  WEIGH,
  GRADIENT,
  NARROW_GRADIENT,
  FINISH
};
enum RowArray : int { SCALES, SLOPES, OWNS, GAINS, REACHES, TERMS };

constexpr int PACK_LINES = 64, NARROW_GROUPS = 32, NARROW_BLOCK = 32, ALIGNMENT = 256,
              LAYERS_DONE = 0;

struct Unit {
  int first_row, rows, group_rows, columns, column_phases, padded, pitch, span, parts;
  int taps, taps_1, taps_2, centre, differentiate, positions_at;
  int weight_start, weight_column, weight_phases_at;
  int gradient_start, gradient_column, gradient_phases_at;
  int packed, kept, factors, partials, part_rows, part_grams;
};

struct Item {
  int kind, layer, unit_at, after, size, row, column, length, lines_at, along_lines;
  int part, lag, first_tap, shift, extent_1, extent_2;
};

enum Dtype : int { FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };

struct Arguments {
  const int* words;
  const Index* addresses;
  char* workspace;
  int* counters;
  Buffers<void> buffers;
  int items_at, item_count, ticket, row_count;
  double strength;
  Dtype weight;
  Form form;
};

struct Tiles {
  int size, small, depth, warps, stages;
};

// Both queue a kernel on a stream of the given device, and throw if any CUDA call fails.
void launch(const Arguments& arguments, Dtype operand, Tiles tiles, int device, void* stream);
void scale(void* flat, const void* factor, Index count, Dtype real, int device, void* stream);

}  // namespace fk::gpu
