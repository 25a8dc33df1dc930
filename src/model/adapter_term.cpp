#include "model/adapter_term.hpp"

#include <algorithm>
#include <utility>

#include "core/errors.hpp"
#include "model/block.hpp"

namespace shardwise {
namespace {

struct Segment {
  Range columns;
  std::vector<const Piece*> pieces;
};

/// Cuts the result's columns wherever a module starts in a tile of its own. Pieces come in the order of their rows.
std::vector<Segment> segments_of(const Assembly& weight, bool gated) {
  std::vector<Segment> segments;
  int covered = 0;
  for (const Piece& piece : weight.pieces) {
    Range rows{weight.outputs, 0};
    for (const Run& run : piece.outputs.runs) {
      if (run.from.size() > 0) rows = {std::min(rows.begin, run.to), std::max(rows.end, run.to + run.from.size())};
    }
    const int start = rows.begin / kTile * kTile;
    if (gated || segments.empty()) {
      segments.push_back({{0, gated ? weight.outputs / 2 : weight.outputs}});
    } else if (rows.size() > 0 && covered > 0 && start >= covered) {
      segments.back().columns.end = start;
      segments.push_back({{start, weight.outputs}});
    }
    segments.back().pieces.push_back(&piece);
    covered = std::max(covered, rows.end);
  }
  if (segments.size() > kMaxSegments) fail(ErrorKind::State, "a matrix joins more modules than adapters allow for");
  return segments;
}

/// The same inputs counted one by one, where a quantised matrix counts blocks.
Inputs dense_inputs(Inputs inputs, MatrixFormat format) {
  if (format.codes == WeightFormat::Dense) return inputs;
  const int size = inputs.head_size == padded(inputs.head_size) ? inputs.whole : inputs.head_size;
  Selection columns{.whole = inputs.whole};
  for (const Run& blocks : inputs.stored.runs) {
    const Range held{blocks.from.begin * kBlockInputs, blocks.from.end * kBlockInputs};
    for (int first = 0, place = 0; first < inputs.whole; first += size, place += padded(size)) {
      const Range part = overlap({place, place + size}, held);
      if (part.size() <= 0) continue;
      columns.runs.push_back(
          {{first + part.begin - place, first + part.end - place}, blocks.to * kBlockInputs + part.begin - held.begin});
    }
  }
  inputs.stored = std::move(columns);
  return inputs;
}

/// A module's rows of B, in the order of its segment's columns from row `to` on.
Selection rows_of_b(Selection rows, const Segment& segment, bool gated, int to) {
  if (gated) return select_range(rows.whole, rows.span(), to);
  for (Run& run : rows.runs) run.to += to - segment.columns.begin;
  return rows;
}

bool is_adapted(const ModelSpec& spec, const Assembly& weight) {
  return std::ranges::any_of(spec.adapters, [&](const AdapterSpec& adapter) {
    return std::ranges::any_of(weight.pieces,
                               [&](const Piece& piece) { return adapter.modules.contains(piece.module); });
  });
}

/// Lists the factors in the layout that AdapterFactors describes.
struct FactorLayout {
  const Assembly& weight;
  bool gated;
  Assembly a{.inputs = weight.inputs, .suffix = ".lora_a"};
  Assembly b{.inputs = kChunkRank, .suffix = ".lora_b"};
  std::vector<float> places;
  std::vector<float> scales;

  int chunks() const { return static_cast<int>(scales.size()); }

  void add_module(const std::string& name, LowRankSpec module, const Piece& piece, const Segment& segment) {
    a.pieces.push_back({name, select_all(module.rank, a.outputs), dense_inputs(piece.inputs, weight.format)});
    for (int first = 0; first < module.rank; first += kChunkRank) {
      const Selection ranks = select_range(module.rank, {first, std::min(first + kChunkRank, module.rank)});
      b.pieces.push_back(
          {name, rows_of_b(piece.outputs, segment, gated, b.outputs), {module.rank, module.rank, ranks}});
      scales.push_back(module.scale);
      a.outputs += kChunkRank;
      b.outputs += segment.columns.size();
    }
  }

  void add_segment(const AdapterSpec& adapter, int number, const Segment& segment) {
    const int first_chunk = chunks();
    const int first_tile = b.outputs / kTile;
    for (const Piece* piece : segment.pieces) {
      const auto found = adapter.modules.find(piece->module);
      if (found != adapter.modules.end())
        add_module(str_cat(kAdapterPrefix, number, ".", piece->module), found->second, *piece, segment);
    }
    for (const int word : {first_chunk, chunks(), first_tile}) places.push_back(static_cast<float>(word));
  }
};

}  // namespace

AdapterTerm::AdapterTerm(Declarations& out, const Assembly& weight, const Linear& layer) {
  const bool activates = layer.gated || layer.activation != Activation::None;
  if (!layer.has_experts()) declare(out, weight, layer.gated, activates ? weight.outputs : 0);
}

AdapterTerm::AdapterTerm(Declarations& out, const Assembly& weight) {
  declare(out, weight, false, AdaptedProduct::kPendingSums * weight.outputs);
}

void AdapterTerm::declare(Declarations& out, const Assembly& weight, bool gated, int sum_floats) {
  if (out.is_drafter() || !is_adapted(out.spec, weight)) return;
  const std::vector<Segment> segments = segments_of(weight, gated);
  for (const Segment& segment : segments) factors_.segments[factors_.segment_count++] = segment.columns;
  FactorLayout layout{weight, gated};
  for (int number = 0; const AdapterSpec& adapter : out.spec.adapters) {
    const int first_chunk = layout.chunks();
    for (const Segment& segment : segments) layout.add_segment(adapter, number, segment);
    factors_.most_chunks = std::max(factors_.most_chunks, layout.chunks() - first_chunk);
    ++number;
  }
  factors_.a = out.matrix(std::move(layout.a));
  factors_.b = out.matrix(std::move(layout.b));
  factors_.places = out.own_constant(std::move(layout.places));
  factors_.scales = out.own_constant(std::move(layout.scales));
  shrunk_ = out.scratch(DType::Float32, AdaptedProduct::shrunk_floats(factors_));
  sums_ = out.transient(sum_floats);
}

bool AdapterTerm::applies(const StepContext& step, Rows in, Rows out) const {
  return factors_.most_chunks > 0 && step.adapter_tile_count > 0 && !in.empty() && !out.empty();
}

AdaptedProduct AdapterTerm::product(const StepContext& step) const {
  return {.backend = step.backend,
          .tiles = step.adapted(),
          .factors = factors_,
          .reproducible = step.arithmetic == Arithmetic::Reproducible,
          .shrunk = step.scratch(shrunk_).data,
          .sums = step.scratch(sums_).data};
}

void AdapterTerm::linear(const StepContext& step, Rows in, const Linear& layer, Rows out) const {
  applies(step, in, out) ? product(step).linear(in, layer, out) : step.backend.linear(in, layer, out);
}

void AdapterTerm::linear_partials(const StepContext& step, Rows in, const Linear& layer, const SumOrder& order,
                                  Partials out) const {
  applies(step, in, out.first) ? product(step).linear_partials(in, layer, order, out)
                               : step.backend.linear_partials(in, layer, order, out);
}

}  // namespace shardwise
