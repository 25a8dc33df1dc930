#include "norms.hpp"

namespace shardwise::op_tests {
namespace {

/// Runs a step three times. A GPU launches the first kernel by kernel, and by the third replays a graph whose kernels
/// spin. That may run twice, so `forward` must write all that it updates.
void in_every_mode(Ranks& ranks, int rows, FunctionRef<void()> prepare, FunctionRef<void(int, const Step&)> forward,
                   FunctionRef<void()> check) {
  Batch batch = make_batch(std::vector<Run>(rows, {.positions = {0, 1}}));
  for (int pass = 0; pass < (ranks[0].target().on_gpu ? 3 : 1); ++pass) {
    SCOPED_TRACE(str_cat("pass ", pass, ", ", ranks[0].collective().transport().name));
    prepare();
    ranks.run(batch, forward);
    check();
    batch.hidden_states = HiddenStates::None;
  }
}

struct UpdateOptions {
  const char* name;
  int biases = 0;
  bool starts_residual = false;
  bool scaled = false;
  int terms = 1;
  std::optional<NormOptions> sum_norm;
  std::optional<NormOptions> norm;
  bool norms_apart = false;  // With Collective::normalize.
};

/// One all-reduce, with its data on every rank.
class AllReduce {
 public:
  AllReduce(Ranks& ranks, const UpdateOptions& options, int rows, int width, int seed)
      : ranks_(ranks),
        options_(options),
        dtype_(ranks[0].activations()),
        residual_(lopsided_values(DType::Float32, seed, rows, width)),
        scales_(random_values(DType::Float32, seed + 1, rows * options.terms, 1)),
        sum_norm_(dtype_, options.sum_norm, width, seed + 2),
        norm_(dtype_, options.norm, width, seed + 4) {
    for (int i = 0; i < options.biases; ++i) biases_[i] = random_values(dtype_, seed + 6 + i, 1, width);
    for (int rank = 0; rank < ranks.size(); ++rank) {
      Device& device = ranks[rank];
      parts_.push_back(random_values(DType::Float32, seed + 8 + rank,
                                     ranks.plan().shares[rank].parts * rows * options.terms, width));
      std::vector<float> scales(scales_.rows);
      for (int row = 0; row < scales_.rows; ++row) scales[row] = scales_[row][0];
      held_.push_back({.parts = device.input(DType::Float32, parts_.back()),
                       .old_residual = device.input(DType::Float32, residual_),
                       .update = {.residual = device.output(DType::Float32, rows, padded(width), 0),
                                  .normed = device.output(dtype_, rows, padded(width), 0),
                                  .norm = norm_.upload(device),
                                  .biases = {device.vector(biases_[0]), device.vector(biases_[1])},
                                  .starts_residual = options.starts_residual,
                                  .sum_norm = sum_norm_.upload(device),
                                  .terms = options.terms,
                                  .scales = options.scaled ? device.array(scales) : nullptr}});
    }
    solve();
  }

  void prepare() const {
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      ranks_[rank].fill_with_nan(held_[rank].update.residual);
      ranks_[rank].fill_with_nan(held_[rank].update.normed);
    }
  }

  void issue(int rank, const Step& step) const {
    Device& device = ranks_[rank];
    const auto& [parts, old_residual, update] = held_[rank];
    // Without tables, embed is a copy that a graph can hold.
    const auto copy = [&](Rows from, Rows to) { device.backend().embed(step, {}, from, to); };
    if (!update.starts_residual) copy(old_residual, update.residual);
    const int rows = step.row_count * update.terms;
    const Partials mine = device.collective().partials(rows);
    for (int part = 0; part < mine.count; ++part) copy(parts.rows(part * rows, rows), mine.part(part));
    ResidualUpdate first = update;
    if (options_.norms_apart) first.norm = {};
    device.collective().all_reduce_add_norm(mine, first);
    if (options_.norms_apart) device.collective().normalize({update.residual, update.normed, update.norm});
    device.collective().all_gather_residual(update.residual);
  }

  void check() const {
    SCOPED_TRACE(options_.name);
    const ResidualUpdate& first = held_.front().update;
    const Values residual = ranks_[0].read(first.residual);
    const Values normed = ranks_[0].read(first.normed);
    expect_close("residual", residual, new_residual_);
    expect_close("normed", normed, [&](int row, int i) { return stored_as(dtype_, normed_[row][i]); });
    for (int rank = 1; rank < ranks_.size(); ++rank) {
      expect_equal(str_cat("residual of rank ", rank), ranks_[rank].read(held_[rank].update.residual), residual);
      expect_equal(str_cat("normed of rank ", rank), ranks_[rank].read(held_[rank].update.normed), normed);
    }
  }

 private:
  struct Held {
    Rows parts;
    Rows old_residual;
    ResidualUpdate update;
  };

  /// In float32, since the plan fixes every bit of it.
  float sum_of_ranks(int row, int column) const {
    const std::vector<SumSlot>& slots = ranks_.plan().slots;
    float sum = 0;
    for (size_t first = 0; first < slots.size(); first += kLeaves) {
      const auto term = [&](int index) {
        const SumSlot slot = slots[first + index];
        return slot.rank < 0 ? 0 : parts_[slot.rank][slot.part * scales_.rows + row][column];
      };
      sum += ((term(0) + term(1)) + (term(2) + term(3))) + ((term(4) + term(5)) + (term(6) + term(7)));
    }
    return sum;
  }

  Expected term_of_each_row(int term) const {
    Expected added{residual_.rows, residual_.columns, [&](int row, int i) {
                     const int source = row * options_.terms + term;
                     const Bounded sum{sum_of_ranks(source, i)};
                     Sum biases;
                     for (int bias = 0; bias < options_.biases; ++bias) biases.add({biases_[bias][0][i]});
                     const Bounded scaled = options_.scaled ? sum * Bounded{scales_[source][0]} : sum;
                     return options_.biases > 0 ? scaled + biases.total() : scaled;
                   }};
    for (int row = 0; row < residual_.rows; ++row) sum_norm_.apply(added[row]);
    return added;
  }

  void solve() {
    new_residual_ = {residual_.rows, residual_.columns, [&](int row, int i) { return Bounded{residual_[row][i]}; }};
    for (int term = 0; term < options_.terms; ++term) {
      const Expected added = term_of_each_row(term);
      const bool starts = options_.starts_residual && term == 0;
      new_residual_ = {added.rows, added.columns,
                       [&](int row, int i) { return starts ? added[row][i] : added[row][i] + new_residual_[row][i]; }};
    }
    normed_ = new_residual_;
    for (int row = 0; row < residual_.rows; ++row) norm_.apply(normed_[row]);
    if (options_.norm && options_.norm->replaces_residual) new_residual_ = normed_;
  }

  Ranks& ranks_;
  UpdateOptions options_;
  DType dtype_;
  Values residual_;
  Values scales_;
  Values biases_[2];
  ReferenceNorm sum_norm_;
  ReferenceNorm norm_;
  std::vector<Values> parts_;  // By rank, as is what they hold.
  std::vector<Held> held_;
  Expected new_residual_;
  Expected normed_;
};

// The all-reduces follow each other in one step, so that a rank which runs ahead would overwrite what others read.
COLLECTIVE_TEST(all_reduce_adds_in_order_and_gives_every_rank_the_same_bits) {
  constexpr int kTerms = 3;
  const UpdateOptions updates[] = {
      {.name = "the sum alone", .starts_residual = true},
      {.name = "biases", .biases = 2, .norm = NormOptions{.kind = NormKind::Layer, .biased = true}},
      {.name = "normed sum", .biases = 1, .sum_norm = NormOptions{.offset = 1}, .norm = NormOptions{.offset = 1}},
      {.name = "scales", .scaled = true, .norm = NormOptions{}},
      {.name = "terms", .scaled = true, .terms = kTerms, .norm = NormOptions{}},
      {.name = "second norm", .norm = NormOptions{.replaces_residual = true}, .norms_apart = true},
      {.name = "scaled, normed sum alone", .starts_residual = true, .scaled = true, .sum_norm = NormOptions{}},
      {.name = "post-norm", .biases = 1, .norm = NormOptions{.kind = NormKind::Layer, .replaces_residual = true}}};
  // More rows than a GPU has spinning blocks, and a width for each of its kernels.
  std::vector<std::pair<int, int>> shapes{{37, 40}, {1, 2050}};
  if (const Target& target = ranks[0].target(); target.on_gpu) {
    shapes.insert(shapes.end(),
                  {{3, 4100}, {2, 8200}, {7, 8200}});  // The last is two-shot, with fewer rows than 8 ranks.
    const int limit = cuda::one_shot_rows(target.medium(), ranks.size(), {.hidden = 1008, .terms = kTerms});
    shapes.insert(shapes.end(), {{limit, 1000}, {limit + 1, 1000}, {801, 112}});  // The last goes in chunks.
  } else {
    shapes.emplace_back(130, 530);  // Two-shot.
  }
  for (const auto& [rows, width] : shapes) {
    const auto scopes = ranks.scopes();
    ranks.reserve(rows, padded(width), kTerms);
    std::vector<AllReduce> reductions;
    for (const UpdateOptions& options : updates)
      reductions.emplace_back(ranks, options, rows, width, 100 * static_cast<int>(reductions.size()));
    const auto prepare = [&] {
      for (const AllReduce& reduction : reductions) reduction.prepare();
    };
    const auto forward = [&](int rank, const Step& step) {
      for (const AllReduce& reduction : reductions) reduction.issue(rank, step);
    };
    in_every_mode(ranks, rows, prepare, forward, [&] {
      for (const AllReduce& reduction : reductions) reduction.check();
    });
  }
}

COLLECTIVE_TEST(rank_0_gathers_every_ranks_logits) {
  constexpr int kRows = 3;
  const auto scopes = ranks.scopes();
  const int vocabulary = ranks.plan().shares.back().vocabulary.end;
  const Values all = random_values(DType::Float32, 40, kRows, vocabulary);
  ranks.reserve(kRows, kTile);
  std::vector<Rows> logits;
  std::vector<Rows> own;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const Range share = ranks.plan().shares[rank].vocabulary;
    const Values columns(kRows, padded(share.size()), [&](int row, int i) { return all[row][share.begin + i]; });
    own.push_back(ranks[rank].input(DType::Float32, columns));
    logits.push_back(rank == 0 ? ranks[0].output(DType::Float32, kRows, all.columns) : own.back());
  }
  const auto prepare = [&] {
    ranks[0].fill_with_nan(logits[0]);
    for (int row = 0; row < kRows && !own[0].empty(); ++row)
      ranks[0].backend().copy_pages({{{0, 1}}}, {{own[0].at(row, 0), logits[0].at(row, 0)}},
                                    sizeof(float) * own[0].width);
  };
  const auto forward = [&](int rank, const Step& step) {
    ranks[rank].collective().gather_logits(logits[rank]);
    ranks[rank].backend().embed(step, {}, {}, ranks[rank].collective().partials(kRows).first);  // No graph is empty.
  };
  in_every_mode(ranks, kRows, prepare, forward, [&] {
    const Values found = ranks[0].read(logits[0]);
    expect_equal("logits", {kRows, vocabulary, [&](int row, int i) { return found[row][i]; }}, all);
  });
}

COLLECTIVE_TEST(rank_0_gathers_every_ranks_words) {
  for (const auto& [rows, words] : {std::pair{1, 4}, {70, kMaxGatheredWords}}) {
    const auto scopes = ranks.scopes();
    ranks.reserve(rows, kTile);
    const auto words_of = [count = rows * words](Range owners) {
      std::vector<int32_t> all;
      for (int i = owners.begin * count; i < owners.end * count; ++i) all.push_back(pick(1 << 30, 50, i, 0));
      return all;
    };
    std::vector<Rows> mine(ranks.size());
    for (int rank = 0; rank < ranks.size(); ++rank)
      mine[rank] = dense_rows(ranks[rank].array(words_of({rank, rank + 1})), DType::Float32, rows, words);
    const std::vector<int32_t> zeros(size_t{1} * ranks.size() * rows * words);
    const Rows all = dense_rows(ranks[0].array(zeros), DType::Float32, ranks.size() * rows, words);
    const auto forward = [&](int rank, const Step& step) {
      ranks[rank].collective().gather(mine[rank], rank == 0 ? all : Rows{});
      ranks[rank].backend().embed(step, {}, {}, ranks[rank].collective().partials(1).first);  // No graph is empty.
    };
    in_every_mode(
        ranks, rows, [&] { ranks[0].backend().upload(std::as_bytes(std::span(zeros)), all.data); }, forward,
        [&] {
          const int count = (ranks.size() - 1) * mine[0].count * all.width;
          EXPECT_TRUE(ranks[0].read(all.row<int32_t>(mine[0].count), count) == words_of({1, ranks.size()}));
        });
  }
}

COLLECTIVE_TEST(broadcast_copies_rank_0s_words) {
  constexpr int kRows = 3;
  constexpr int kHidden = 4112;
  constexpr int kCounts[] = {1, 5, kRows * kHidden, 256};
  const auto scopes = ranks.scopes();
  ranks.reserve(kRows, kHidden);
  const auto words_of = [](int rank, int count) {
    std::vector<int32_t> words(round_up(count, 4));
    for (int i = 0; i < count; ++i) words[i] = static_cast<int32_t>(derive_key(derive_key(rank, count), i));
    return words;
  };
  Grid<int32_t*> words(ranks.size(), std::size(kCounts),
                       [&](int rank, int index) { return ranks[rank].array(words_of(rank, kCounts[index])); });
  const auto for_each_array = [&](FunctionRef<void(int rank, int count, int32_t* data)> visit) {
    for (int rank = 0; rank < ranks.size(); ++rank) {
      ranks[rank].backend().activate();
      for (int index = 0; index < words.columns; ++index) visit(rank, kCounts[index], words[rank][index]);
    }
  };
  const auto prepare = [&] {
    for_each_array([&](int rank, int count, int32_t* data) {
      const std::vector<int32_t> own = words_of(rank, count);
      ranks[rank].backend().upload(std::as_bytes(std::span(own)), reinterpret_cast<std::byte*>(data));
    });
  };
  const auto forward = [&](int rank, const Step& step) {
    for (int index = 0; index < words.columns; ++index)
      ranks[rank].collective().broadcast(words[rank][index], kCounts[index]);
    ranks[rank].backend().embed(step, {}, {}, ranks[rank].collective().partials(kRows).first);  // No graph is empty.
  };
  in_every_mode(ranks, kRows, prepare, forward, [&] {
    for_each_array([&](int rank, int count, const int32_t* data) {
      const std::vector<int32_t> found = ranks[rank].read(data, count);
      EXPECT_TRUE(std::equal(found.begin(), found.end(), words_of(0, count).begin()))
          << count << " words on rank " << rank;
    });
  });
}

}  // namespace
}  // namespace shardwise::op_tests
