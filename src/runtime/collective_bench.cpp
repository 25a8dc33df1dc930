// Every rank has a pool of random whole numbers, whose float32 sums are exact in any order. The rows of an exchange are
// overlapping windows on that pool, and each exchange's windows start further on. So stale or misplaced data gives a
// wrong value, and the host works out what is right in one pass over the pools.

#include "runtime/collective_bench.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>

#include "core/errors.hpp"

namespace shardwise {
namespace {

constexpr int kRowStride = 3 * kTile;  // From one row's window to the next.
constexpr int kExchangeStride = 7 * kTile;
constexpr int kShortWords = 64;  // Of each row of a gather or a broadcast.
constexpr int kMaxBenchRows = 1 << 14;
constexpr float kEpsilon = 1e-5F;

// A GPU launches a step kernel by kernel, then captures it, and replays the graph by its third run.
constexpr int kWarmRuns = 3;
constexpr int kTimedRuns = 5;

// Exchanges in a step. Three take the same buffer twice, where two are used in turn. The most are about a model's.
constexpr int kFewestExchanges = 3;
constexpr int kMostChecked = 16;
constexpr int kMostTimed = 64;
constexpr size_t kCheckedBytes = 8 << 20;  // Of a step's results, unless the fewest exchanges take more.

size_t window_start(int exchange, int row) {
  return size_t{1} * exchange * kExchangeStride + size_t{1} * row * kRowStride;
}

/// A step of one-row sequences, which a GPU replays from a graph if it has few enough.
Batch decoding_batch(int rows) {
  Batch batch;
  batch.rows.resize(rows);
  for (int row = 0; row < rows; ++row) batch.sequences.push_back({row, row + 1});
  batch.pages = {kNoPage};
  return batch;
}

}  // namespace

/// Some exchanges of one kind and size: a step's, or for a shift as many ticks.
struct CollectiveBench::Round {
  Exchange exchange;
  int rows;
  int width;  // Of a result's row.
  int count;
  bool checked;  // Otherwise only the first exchange gets new data, so that the time is not that of copies.

  size_t values() const { return size_t{1} * rows * width; }
};

/// One rank's part in the rounds.
class CollectiveBench::Trial {
 public:
  Trial(const CollectivePlan& plan, RankDevice opened, int number, int stages)
      : device(std::move(opened)),
        plan_(plan),
        rank_(number % plan.ranks()),
        stage_(number / plan.ranks()),
        stages_(stages) {}

  Backend& backend() const { return *device.backend; }
  Collective& collective() const { return *device.collective; }

  void allocate(const Round& round) {
    for (Buffer* old : {&pool_, &input_, &results_}) *old = {};
    pool_values_ = window_start(round.count, round.rows) + round.width;
    result_values_ = round.values() * (round.exchange == Exchange::Gather ? plan_.ranks() : 1);
    pool_ = backend().allocate(sizeof(float) * pool_values_ * kMaxParts, Use::Workspace);
    input_ = backend().allocate(sizeof(float) * round.values(), Use::Workspace);
    results_ = backend().allocate(sizeof(float) * result_values_ * round.count, Use::Workspace);

    const std::vector<float> ones(round.width, 1);
    std::vector<std::byte> weights(size_of(activations()) * ones.size());
    convert(ones.data(), DType::Float32, weights.data(), activations(), ones.size());
    ones_ = backend().allocate(weights.size(), Use::Workspace);
    upload(weights, ones_.data());
  }

  void renew_pool(uint64_t seed) {
    seed_ = seed;
    for (int part = 0; part < plan_.shares[rank_].parts; ++part) {
      const std::vector<float> values = pool_of(stage_, rank_, part);
      upload(std::as_bytes(std::span(values)), pool_.data() + sizeof(float) * pool_values_ * part);
    }
  }

  void run_step(const Round& round, const Batch& batch) {
    backend().start_step(batch, {}, [&](const Step& step) {
      for (int index = 0; index < round.count; ++index) issue(step, round, index);
    });
    backend().finish_step();
    collective().check();
  }

  /// As in a pipeline, a step comes before the shift. The last tick waits until its rows have arrived.
  void run_tick(const Round& round, const Batch& batch, int index) {
    const Rows sent = input(round);
    const Rows received = result(round, index);
    const size_t bytes = sizeof(float) * round.values();
    backend().start_step(batch, {}, [&](const Step& step) { fill(step, round, index, 0, sent); });
    device.stage_link->shift({sent.data, stage_ + 1 < stages_ ? bytes : 0}, {received.data, stage_ > 0 ? bytes : 0});
    backend().finish_step();
    if (index + 1 == round.count) download(received.rows(0, 1).columns(0, kTile));
    device.stage_link->check();
  }

  void check(const Round& round) {
    switch (round.exchange) {
      case Exchange::AllReduce:
        return check_sums(round);
      case Exchange::Gather:
      case Exchange::GatherLogits:
        for (int other = 1; rank_ == 0 && other < plan_.ranks(); ++other) check_copies(round, stage_, other);
        return;
      case Exchange::Broadcast:
        return check_copies(round, stage_, 0);
      case Exchange::Shift:
        if (stage_ > 0) check_copies(round, stage_ - 1, rank_);
        return;
    }
  }

  RankDevice device;  // Before the buffers, which it must outlive.
  size_t checked = 0;
  size_t wrong = 0;

 private:
  DType activations() const { return backend().traits().activations; }

  /// Waits too, since the bytes are the caller's.
  void upload(std::span<const std::byte> bytes, std::byte* to) const {
    backend().upload(bytes, to);
    download(dense_rows(to, DType::Float32, 1, 1));
  }

  /// Of dense rows.
  std::vector<float> download(Rows rows) const {
    std::vector<float> values(size_t{1} * rows.count * rows.width);
    std::vector<std::byte> bytes(size_of(rows.dtype) * values.size());
    backend().download(rows.data, bytes);
    convert(bytes.data(), rows.dtype, values.data(), DType::Float32, values.size());
    return values;
  }

  std::vector<float> pool_of(int stage, int rank, int part) const {
    constexpr int kRange = 2048;
    const uint64_t key = derive_key(derive_key(derive_key(seed_, stage), rank), part);
    std::vector<float> values(pool_values_);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = static_cast<float>(derive_key(key, i) % kRange) - kRange / 2.0F;
    return values;
  }

  /// What a rank sends, or the residual.
  Rows input(const Round& round) const { return dense_rows(input_.data(), DType::Float32, round.rows, round.width); }

  Rows result(const Round& round, int index) const {
    const DType dtype = round.exchange == Exchange::AllReduce ? activations() : DType::Float32;
    float* first = results_.data<float>() + (round.checked ? index : 0) * result_values_;
    return dense_rows(first, dtype, static_cast<int>(result_values_ / round.width), round.width);
  }

  // Without tables, embed is a copy that a graph can hold.
  void fill(const Step& step, const Round& round, int index, int part, Rows to) const {
    if ((!round.checked && index > 0) || to.empty()) return;
    Rows from = to;
    from.data = pool_.data() + sizeof(float) * (pool_values_ * part + window_start(index, 0));
    from.stride = kRowStride;
    backend().embed(step, {}, from, to);
  }

  void issue(const Step& step, const Round& round, int index) const {
    const Rows out = result(round, index);
    switch (round.exchange) {
      case Exchange::AllReduce:
        return issue_all_reduce(step, round, index);
      case Exchange::Gather:
        fill(step, round, index, 0, input(round));
        return collective().gather(input(round), out);
      case Exchange::GatherLogits: {
        const int own = padded(plan_.shares[rank_].vocabulary.size());
        const Rows logits = rank_ == 0 ? out : dense_rows(input_.data(), DType::Float32, round.rows, own);
        fill(step, round, index, 0, logits.columns(0, own));
        return collective().gather_logits(logits);
      }
      case Exchange::Broadcast:
        fill(step, round, index, 0, out);
        return collective().broadcast(out.row<int32_t>(0), static_cast<int>(round.values()));
      case Exchange::Shift:
        fail(ErrorKind::State, "a shift is no part of a step");
    }
  }

  void issue_all_reduce(const Step& step, const Round& round, int index) const {
    const Partials mine = collective().partials(round.rows);
    for (int part = 0; part < mine.count; ++part) fill(step, round, index, part, mine.part(part));
    collective().all_reduce_add_norm(
        mine, {.residual = input(round),
               .normed = result(round, index),
               .norm = {.weight = ones_.data(), .kind = NormKind::Rms, .epsilon = kEpsilon, .width = round.width},
               .starts_residual = index == 0});
    if (round.checked && index + 1 == round.count) collective().all_gather_residual(input(round));
  }

  /// Counts the values that are not `gain` times those expected, within a relative `tolerance`.
  void compare(const float* found, const float* expected, int count, float gain = 1, float tolerance = 0) {
    int right = 0;
    for (int i = 0; i < count; ++i)
      right += std::abs(found[i] - gain * expected[i]) <= tolerance * std::abs(gain * expected[i]) ? 1 : 0;
    checked += count;
    wrong += count - right;
  }

  /// What came from one other rank.
  void check_copies(const Round& round, int stage, int rank) {
    const std::vector<float> pool = pool_of(stage, rank, 0);
    const int first_row = round.exchange == Exchange::Gather ? rank * round.rows : 0;
    const Range columns =
        round.exchange == Exchange::GatherLogits ? plan_.shares[rank].vocabulary : Range{0, round.width};
    for (int index = 0; index < round.count; ++index) {
      const std::vector<float> found = download(result(round, index).rows(first_row, round.rows));
      for (int row = 0; row < round.rows; ++row)
        compare(found.data() + size_t{1} * row * round.width + columns.begin, &pool[window_start(index, row)],
                columns.size());
    }
  }

  std::vector<float> sum_of_pools() const {
    std::vector<float> sum(pool_values_);
    for (int rank = 0; rank < plan_.ranks(); ++rank) {
      for (int part = 0; part < plan_.shares[rank].parts; ++part)
        std::ranges::transform(sum, pool_of(stage_, rank, part), sum.begin(), std::plus{});
    }
    return sum;
  }

  /// The normed rows of every all-reduce, and the residual, which is the exact sum of them all.
  void check_sums(const Round& round) {
    constexpr float kNormTolerance = 0x1p-7F;  // Two roundings to bfloat16.
    const std::vector<float> sum = sum_of_pools();
    std::vector<float> residual(window_start(0, round.rows) + round.width);
    for (int index = 0; index < round.count; ++index) {
      for (size_t i = 0; i < residual.size(); ++i) residual[i] += sum[window_start(index, 0) + i];
      const std::vector<float> normed = download(result(round, index));
      for (int row = 0; row < round.rows; ++row) {
        const std::span values(&residual[window_start(0, row)], round.width);
        double squares = 0;
        for (const double value : values) squares += value * value;
        const auto gain = static_cast<float>(1 / std::sqrt(squares / round.width + kEpsilon));
        compare(&normed[size_t{1} * row * round.width], values.data(), round.width, gain, kNormTolerance);
      }
    }
    const std::vector<float> found = download(input(round));
    for (int row = 0; row < round.rows; ++row)
      compare(&found[size_t{1} * row * round.width], &residual[window_start(0, row)], round.width);
  }

  const CollectivePlan& plan_;
  int rank_;  // In its stage.
  int stage_;
  int stages_;
  uint64_t seed_ = 0;
  size_t pool_values_ = 0;    // For each part of the partial sums.
  size_t result_values_ = 0;  // For each exchange.
  Buffer pool_;
  Buffer input_;
  Buffer results_;
  Buffer ones_;  // The norm's weights.
};

CollectiveBench::CollectiveBench(CollectivePlan plan, std::vector<RankDevice> devices,
                                 std::shared_ptr<ProcessGroup> process_group, int hidden)
    : plan_(std::move(plan)),
      process_group_(std::move(process_group)),
      hidden_(padded(hidden)),
      threads_(static_cast<int>(devices.size())) {
  const int stages = process_group_->size() * threads_.size() / plan_.ranks();
  trials_.reserve(devices.size());
  for (int index = 0; index < threads_.size(); ++index)
    trials_.emplace_back(plan_, std::move(devices[index]), process_group_->rank() + index, stages);
}

CollectiveBench::~CollectiveBench() = default;

void CollectiveBench::require_available(Exchange exchange) const {
  if (exchange == Exchange::Shift && !trials_.front().device.stage_link)
    fail(ErrorKind::Config, "a shift passes rows between pipeline stages; use pp=2 or more");
}

TransportInfo CollectiveBench::transport(Exchange exchange) const {
  require_available(exchange);
  const RankDevice& device = trials_.front().device;
  return exchange == Exchange::Shift ? device.stage_link->transport() : device.collective->transport();
}

void CollectiveBench::on_every_rank(FunctionRef<void(Trial&)> job) {
  const auto work = [&](int index) {
    trials_[index].backend().activate();
    job(trials_[index]);
  };
  threads_.run_or_abort(work, [&] {
    for (const Trial& trial : trials_) trial.device.abort();
  });
}

void CollectiveBench::reserve(const Round& round) {
  const bool shifts = round.exchange == Exchange::Shift;
  const CollectiveSize size{.rows = round.rows,
                            .hidden = hidden_,
                            .outputs = round.rows,
                            .whole_rows = round.exchange == Exchange::GatherLogits ? round.rows : 0};
  process_group_->agree([&] {
    on_every_rank([&](Trial& trial) {
      trial.allocate(round);
      trial.backend().reserve({.rows = round.rows, .outputs = round.rows, .pages = 1}, {});
      trial.collective().reserve(size);
      if (shifts) trial.device.stage_link->reserve(sizeof(float) * round.values());
    });
  });
  on_every_rank([&](Trial& trial) {
    trial.collective().connect();
    if (shifts) trial.device.stage_link->connect();
  });
}

double CollectiveBench::run(const Round& round) {
  const bool shifts = round.exchange == Exchange::Shift;
  Batch batch = decoding_batch(shifts ? 1 : round.rows);
  if (shifts) batch.hidden_states = HiddenStates::All;  // Each tick copies other rows, so no graph may serve them all.
  process_group_->all_reduce_min(0);                    // Processes start together.
  const auto start = std::chrono::steady_clock::now();
  if (!shifts) on_every_rank([&](Trial& trial) { trial.run_step(round, batch); });
  for (int tick = 0; shifts && tick < round.count; ++tick)
    on_every_rank([&](Trial& trial) { trial.run_tick(round, batch, tick); });
  return -process_group_->all_reduce_min(-Seconds(std::chrono::steady_clock::now() - start).count());
}

ExchangeResult CollectiveBench::measure(Exchange exchange, int rows, Seconds budget) {
  require_available(exchange);
  if (rows < 1 || rows > kMaxBenchRows)
    fail(ErrorKind::Config, "rows=", rows, " is out of range; use 1 to ", kMaxBenchRows);
  Round round{.exchange = exchange, .rows = rows, .width = hidden_, .count = 0, .checked = true};
  if (exchange == Exchange::Gather || exchange == Exchange::Broadcast) round.width = std::min(kShortWords, hidden_);
  if (exchange == Exchange::GatherLogits) round.width = padded(plan_.shares.back().vocabulary.end);
  ExchangeResult result{.bytes = sizeof(float) * round.values()};
  round.count = static_cast<int>(std::clamp<size_t>(kCheckedBytes / result.bytes, kFewestExchanges, kMostChecked));

  reserve(round);
  double each = 0;
  for (int pass = 0; pass < kWarmRuns; ++pass) {
    ++seed_;
    on_every_rank([&](Trial& trial) { trial.renew_pool(seed_); });
    each = run(round) / round.count;
    on_every_rank([&](Trial& trial) { trial.check(round); });
  }
  std::vector<ExchangeResult> counts;
  counts.reserve(trials_.size());
  for (Trial& trial : trials_)
    counts.push_back({.checked = std::exchange(trial.checked, 0), .wrong = std::exchange(trial.wrong, 0)});
  for (const ExchangeResult& count : process_group_->all_gather_values(counts)) {
    result.checked += count.checked;
    result.wrong += count.wrong;
  }

  round.checked = false;
  const double affordable = budget.count() / each / (kWarmRuns + kTimedRuns);
  round.count =
      affordable > kFewestExchanges ? static_cast<int>(std::min<double>(affordable, kMostTimed)) : kFewestExchanges;
  // Reserving again drops the graph of the checked step.
  on_every_rank([&](Trial& trial) { trial.backend().reserve({.rows = rows, .outputs = rows, .pages = 1}, {}); });
  std::vector<double> times(kWarmRuns + kTimedRuns);
  for (double& time : times) time = run(round) / round.count;
  std::sort(times.begin() + kWarmRuns, times.end());
  result.seconds = times[kWarmRuns + kTimedRuns / 2];
  return result;
}

}  // namespace shardwise
