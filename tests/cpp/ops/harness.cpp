#include "harness.hpp"

#include <algorithm>
#include <cstdlib>
#include <iomanip>
#include <map>
#include <string_view>

#include "cpu/open.hpp"
#include "cuda/open.hpp"

namespace shardwise::op_tests {
namespace {

constexpr std::byte kNanByte{0xff};  // In every type.
constexpr Seconds kTimeout{30};

int margin_of(Rows rows) { return static_cast<int>(rows.stride - padded(rows.width)) / 2; }

size_t bytes_with_margins(Rows rows) { return size_of(rows.dtype) * (rows.count + 1) * rows.stride; }

/// Three ranks hold several subtrees each, and five fill two trees. Of eight, two have no share of the vocabulary.
CollectivePlan make_plan(int ranks) {
  const std::map<int, std::string_view> owners{{1, "0......."}, {2, "0...1..."},         {3, "0.1.122."},
                                               {4, "0.1.2.3."}, {5, "0.1.2.3.4......."}, {8, "01234567"}};
  const int vocabulary = ranks == 8 ? 90 : 20011;
  CollectivePlan plan;
  for (int rank = 0; rank < ranks; ++rank) {
    const Range tiles = even_part(ceil_div(vocabulary, kTile), ranks, rank);
    plan.shares.push_back({.vocabulary = {tiles.begin * kTile, std::min(tiles.end * kTile, vocabulary)}});
  }
  for (const char owner : owners.at(ranks)) {
    const int rank = owner - '0';
    plan.slots.push_back(owner == '.' ? SumSlot{} : SumSlot{.rank = rank, .part = plan.shares[rank].parts++});
  }
  return plan;
}

std::vector<RankDevice> open_ranks(const Target& target, const CollectivePlan& plan,
                                   const std::shared_ptr<ProcessGroup>& process_group) {
  // NOLINTBEGIN(concurrency-mt-unsafe): the last target's threads have ended.
  setenv(target.on_gpu ? "SHARDWISE_GPU_KERNELS" : "SHARDWISE_CPU_KERNELS", target.kernels.c_str(), 1);
  setenv("SHARDWISE_GPU_TRANSPORT", target.through_host ? "host" : "", 1);
  // NOLINTEND(concurrency-mt-unsafe)
  if (target.on_gpu) {
    const Range local = process_group->local_ranks(target.ranks * target.stages);
    std::vector<int> ordinals;
    for (int rank = local.begin; rank < local.end; ++rank) ordinals.push_back(rank % cuda::count_gpus().count);
    return cuda::open_devices(plan, {.ordinals = ordinals,
                                     .process_group = process_group,
                                     .stages = target.stages,
                                     .dtype = target.dtype,
                                     .reproducible = target.reproducible,
                                     .timeout = kTimeout,
                                     .library_folders = {SHARDWISE_TOOLKIT_LIBRARIES}});
  }
  // More than two threads cut their tasks in another way, so the two modes take one way each.
  const int threads = target.reproducible ? 1 : 3;
  return cpu::open_devices(plan, {.process_group = process_group,
                                  .stages = target.stages,
                                  .threads_per_rank = threads,
                                  .reproducible = target.reproducible,
                                  .timeout = kTimeout});
}

/// Enough for every test of one device.
void reserve_for_operations(Backend& backend, bool on_gpu) {
  constexpr int kWidest = 4224;
  backend.reserve({.rows = on_gpu ? 10240 : 2048,
                   .outputs = 64,
                   .copies = 2,
                   .top_logits = 1 << 15,
                   .pages = 256,
                   .rule_words = 1 << 14,
                   .mask_words = 1 << 16,
                   .run_pages = 256},
                  {.heads = 32,
                   .kv_heads = 32,
                   .head_stride = 576,
                   .widest_input = kWidest,
                   .gated_outputs = kWidest,
                   .vocabulary = 1 << 16,
                   .head_inputs = 512,
                   .scan = {.heads = {0, 2}, .key_heads = {0, 1}, .key_stride = 256, .value_stride = 256},
                   .quantized_values = size_t{kWidest} * kWidest,
                   .widest_fp8_input = kWidest,
                   .choice_ratio = 64,  // So little room for scores that the rows of a long prompt take turns.
                   .sparse_bytes = 1 << 22,
                   .gates_streams = true});
}

}  // namespace

float round_to(DType dtype, double value) {
  auto wide = static_cast<float>(value);
  uint32_t narrow = 0;
  convert(&wide, DType::Float32, &narrow, dtype, 1);
  convert(&narrow, dtype, &wide, DType::Float32, 1);
  return wide;
}

Values random_values(DType dtype, int seed, int rows, int width) {
  return {rows, padded(width), [&](int row, int column) {
            return column < width ? round_to(dtype, pick(1 << 30, seed, row, column) * 0x1p-29 - 1) : 0;
          }};
}

Values repeated(const Values& values, int rows) {
  Values all(rows, values.columns);
  for (int row = 0; row < rows; ++row) std::copy_n(values[row % values.rows], values.columns, all[row]);
  return all;
}

void expect_close(const std::string& what, const Values& found, FunctionRef<Bounded(int, int)> expected) {
  std::string first;
  int wrong = 0;
  for (int row = 0; row < found.rows; ++row) {
    for (int column = 0; column < found.columns; ++column) {
      const auto [value, error] = expected(row, column);
      const float cell = found[row][column];
      if (std::abs(cell - value) <= error || (std::isnan(value) && std::isnan(cell)) || wrong++ > 0) continue;
      first = str_cat(std::setprecision(9), "[", row, ", ", column, "] is ", cell, " for ", value, " +- ", error);
    }
  }
  if (wrong > 0) {
    ADD_FAILURE() << what << ": " << wrong << " of " << found.rows << " x " << found.columns << " are wrong; " << first;
  }
}

void expect_close(const std::string& what, const Values& found, const Expected& expected) {
  expect_close(what, found, [&](int row, int column) { return expected[row][column]; });
}

void expect_equal(const std::string& what, const Values& found, const Values& expected) {
  expect_close(what, found, [&](int row, int column) { return Bounded{expected[row][column]}; });
}

Batch make_batch(const std::vector<Run>& runs) {
  Batch batch;
  batch.hidden_states = HiddenStates::All;
  for (const Run& run : runs) {
    const auto first = static_cast<int>(batch.rows.size());
    batch.checking += run.has_drafts ? 1 : 0;
    batch.sequences.push_back({first, first + run.positions.size()});
    for (int position = run.positions.begin; position < run.positions.end; ++position) {
      BatchRow& row = batch.rows.emplace_back();
      row.position = row.position_id = position;
      row.state_pages = row.page_table = static_cast<int>(batch.pages.size());
      row.key_limit = run.key_limit;
    }
    batch.pages.insert(batch.pages.end(), run.pages.begin(), run.pages.end());
  }
  return batch;
}

Batch make_decode_batch(int rows) {
  Batch batch = make_batch(std::vector<Run>(rows, {.positions = {0, 1}}));
  batch.hidden_states = HiddenStates::None;
  return batch;
}

Batch make_sampling_batch(std::vector<Output> outputs) {
  Batch batch = make_batch(std::vector<Run>(outputs.size(), {.positions = {0, 1}}));
  for (int row = 0; row < std::ssize(outputs); ++row) {
    outputs[row].row = row;
    batch.top_logits = std::max(batch.top_logits, outputs[row].top.end);
    batch.copies = std::max(batch.copies, outputs[row].copy_to + 1);
  }
  batch.outputs = std::move(outputs);
  return batch;
}

Device::Device(Target target, RankDevice rank)
    : target_(std::move(target)),
      rank_(std::move(rank)),
      capacity_((target_.on_gpu && target_.ranks * target_.stages == 1 ? 320 : 48) << 20) {
  backend().activate();
  arena_ = backend().allocate(capacity_, Use::Workspace);
  const std::string& description = backend().traits().description;
  if (description.find(" " + target_.kernels + " kernels") == std::string::npos)
    fail(ErrorKind::Device, "asked for ", target_.kernels, " kernels, and got ", description);
}

std::byte* Device::allocate(size_t bytes) {
  constexpr size_t kAlignment = 256;  // As cudaMalloc gives, and cuBLASLt expects of weights.
  backend().activate();
  const size_t first = used_;
  used_ += round_up(bytes, kAlignment);
  if (used_ > capacity_) fail(ErrorKind::OutOfMemory, "the test needs more than its ", format_bytes(capacity_));
  return arena_.data() + first;
}

Rows Device::stage(Rows rows) {
  staging_.assign(bytes_with_margins(rows), kNanByte);
  rows.data = staging_.data() + size_of(rows.dtype) * margin_of(rows);
  return rows;
}

void Device::upload(Rows staged, Rows to) {
  backend().activate();
  if (!staging_.empty()) backend().upload(staging_, to.data - (staged.data - staging_.data()));
}

void Device::fill_with_nan(Rows rows) { upload(stage(rows), rows); }

Rows Device::output(DType dtype, int rows, int width, int margin) {
  Rows out{.dtype = dtype, .count = rows, .width = width, .stride = padded(width) + 2 * margin};
  out.data = allocate(bytes_with_margins(out)) + size_of(dtype) * margin;
  fill_with_nan(out);
  return out;
}

Rows Device::input(DType dtype, const Values& values, int margin) {
  Rows in{.dtype = dtype, .count = values.rows, .width = values.columns, .stride = padded(values.columns) + 2 * margin};
  in.data = allocate(bytes_with_margins(in)) + size_of(dtype) * margin;
  const Rows staged = stage(in);
  for (int row = 0; row < in.count; ++row) convert(values[row], DType::Float32, staged.at(row, 0), dtype, in.width);
  upload(staged, in);
  return in;
}

Values Device::read(Rows rows) {
  const Rows staged = stage(rows);
  backend().activate();
  backend().download(rows.at(0, -margin_of(rows)), staging_);
  const auto is_untouched = [](const std::byte* from, const std::byte* to) {
    return std::all_of(from, to, [](std::byte byte) { return byte == kNanByte; });
  };
  Values values(rows.count, rows.width);
  const std::byte* gap = staging_.data();
  bool margins_hold = true;
  for (int row = 0; row < rows.count; gap = staged.at(row++, rows.width)) {
    margins_hold = margins_hold && is_untouched(gap, staged.at(row, 0));
    convert(staged.at(row, 0), rows.dtype, values[row], DType::Float32, rows.width);
  }
  if (!margins_hold || !is_untouched(gap, staging_.data() + staging_.size()))
    ADD_FAILURE() << "a kernel wrote outside its " << rows.count << " x " << rows.width << " results";
  return values;
}

StepResult Device::run(const Batch& batch, FunctionRef<void(const Step&)> forward, std::span<std::byte* const> pages) {
  std::byte* const no_page = nullptr;
  backend().start_step(batch, pages.empty() ? std::span(&no_page, 1) : pages, [&](const Step& step) {
    if (!step.has_masks) forward(step);
  });
  if (batch.mask_words > 0) backend().resume_step(batch.masks, forward);
  return backend().finish_step();
}

Ranks::Ranks(const Target& target, const std::shared_ptr<ProcessGroup>& processes)
    : plan_(make_plan(target.ranks)), threads_(processes->local_ranks(target.ranks * target.stages).size()) {
  for (RankDevice& rank : open_ranks(target, plan_, processes)) devices_.emplace_back(target, std::move(rank));
  if (target.ranks * target.stages == 1) reserve_for_operations(devices_.front().backend(), target.on_gpu);
}

void Ranks::reserve(int rows, int hidden, int terms) {
  const StepSize step{.rows = rows, .outputs = rows, .pages = rows};
  for (const Device& device : devices_) {
    device.backend().activate();
    device.backend().reserve(step, {});
    device.collective().reserve({.rows = rows, .hidden = hidden, .terms = terms, .outputs = rows, .whole_rows = rows});
  }
  for (const Device& device : devices_) device.collective().connect();
}

void Ranks::run(const Batch& batch, FunctionRef<void(int, const Step&)> forward) {
  threads_.run([&](int rank) {
    Device& device = devices_[rank];
    try {
      device.backend().activate();
      device.run(batch, [&](const Step& step) { forward(rank, step); });
      device.collective().check();
    } catch (...) {
      device.collective().abort();
      throw;
    }
  });
}

}  // namespace shardwise::op_tests
