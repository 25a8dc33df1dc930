// The CPU back end's sparse attention. A row's keys are gathered into pages of their own, which the dense kernels read.

#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "cpu/backend.hpp"

namespace shardwise::cpu {
namespace {

void store_pooled(const PooledKeys& keys, std::span<const float> key, std::byte* to) {
  if (!keys.has_codes()) return convert(key.data(), DType::Float32, to, keys.dtype, key.size());
  uint32_t largest = 0;
  for (const float value : key) largest = std::max(largest, CacheScale::magnitude(value));
  const CacheScale scale = CacheScale::covering(largest);
  for (const float value : key) *to++ = std::byte{scale.encode(value)};
  *to = std::byte{scale.bits};
}

void choose_best(std::span<const float> scores, std::span<int32_t> chosen) {
  std::vector<uint64_t> ranks(scores.size());
  for (int group = 0; group < std::ssize(scores); ++group) ranks[group] = rank_expert(scores[group], group);
  std::ranges::nth_element(ranks, ranks.begin() + std::ssize(chosen), std::greater{});
  std::ranges::transform(std::span(ranks).first(chosen.size()), chosen.begin(), expert_of);
  std::ranges::sort(chosen);
}

/// Copies tokens into a head's part of a page, whose layout kernels/attention.hpp describes.
template <class Element>
struct TokenCopier {
  const Attention& layer;

  ptrdiff_t slab() const { return ptrdiff_t{kPageTokens} * layer.head_stride; }

  void copy_value(const Element* from, ptrdiff_t panel_step, Element* to) const {
    for (int d = 0; d < layer.head_stride; d += kPanel, from += panel_step, to += ptrdiff_t{kPageTokens} * kPanel)
      std::copy_n(from, kPanel, to);
  }

  void copy_token(const std::byte* part, ptrdiff_t slot, std::byte* to_part, ptrdiff_t to_slot) const {
    const auto* from = reinterpret_cast<const Element*>(part);
    auto* to = reinterpret_cast<Element*>(to_part);
    const auto key_of = [&](ptrdiff_t own) { return own / kPanel * kPanel * layer.head_stride + own % kPanel; };
    for (ptrdiff_t d = 0; layer.latent == 0 && d < layer.head_stride; ++d)
      to[key_of(to_slot) + d * kPanel] = from[key_of(slot) + d * kPanel];
    const ptrdiff_t values = (layer.slabs() - 1) * slab();
    copy_value(from + values + slot * kPanel, ptrdiff_t{kPageTokens} * kPanel, to + values + to_slot * kPanel);
    for (ptrdiff_t i = 0; layer.has_codes() && i < layer.slabs(); ++i)
      to[layer.slabs() * slab() + i * kPageTokens + to_slot] = from[layer.slabs() * slab() + i * kPageTokens + slot];
  }

  void copy_pooled(const std::byte* key, std::byte* to_part, ptrdiff_t to_slot) const {
    const auto* from = reinterpret_cast<const Element*>(key);
    auto* to = reinterpret_cast<Element*>(to_part);
    copy_value(from, kPanel, to + to_slot * kPanel);
    if (layer.has_codes()) to[slab() + to_slot] = from[layer.head_stride];
  }

  void gather(const Step& step, const SparseKeys& keys, int index, int kv_head, std::byte* to) const {
    const BatchRow& row = step.rows[index];
    for (int key = 0; key < keys.count(layer, row); ++key) {
      const SparseKeys::Place place = keys.place(layer, row, index, key);
      std::byte* page = to + layer.head_bytes() * (key / kPageTokens);
      if (place.is_pooled) {
        copy_pooled(keys.pooled.rows.row(step, row, place.index), page, key % kPageTokens);
      } else {
        copy_token(layer.keys(step.pages[layer.page_of(row.page_table, place.index)], kv_head),
                   place.index % kPageTokens, page, key % kPageTokens);
      }
    }
  }
};

void gather_keys(const Step& step, const Attention& layer, const SparseKeys& keys, int row, int kv_head,
                 std::byte* to) {
  if (layer.has_codes()) return TokenCopier<uint8_t>{layer}.gather(step, keys, row, kv_head, to);
  if (layer.cache_type == DType::Float32) return TokenCopier<uint32_t>{layer}.gather(step, keys, row, kv_head, to);
  TokenCopier<uint16_t>{layer}.gather(step, keys, row, kv_head, to);
}

/// Some readers of one key/value head, as a dense layer on pages that hold only that head.
Attention gathered_layer(Attention layer, Range readers) {
  layer.heads = {0, readers.size()};
  layer.kv_heads = {0, 1};
  layer.group = readers.size();
  layer.cache_group = layer.window = 0;
  layer.cache_groups = 1;
  layer.layer_offset = 0;
  if (layer.sinks != nullptr) layer.sinks += readers.begin;
  return layer;
}

}  // namespace

void CpuBackend::turn_heads(const HeadTurn& turn, Rows heads) {
  pool_.for_each(heads.count, [&](int row, int) {
    for (int first = 0; first < heads.width; first += turn.head_stride)
      turn.apply<float>(LoneWorker{}, turn.angles_of(row), heads.row<float>(row) + first);
  });
}

void CpuBackend::pool_keys(const Step& step, const KeyPool& pool, Rows in) {
  pool_.for_each(step.row_count, [&](int index, int member) {
    const std::span key(scratch(member), pool.keys.head_stride);
    if (!KeyPooler<float, LoneWorker>{{}, step, pool, in, index}.run(key.data())) return;
    const BatchRow& row = step.rows[index];
    store_pooled(pool.keys, key, pool.keys.rows.row(step, row, row.position / pool.keys.rows.ratio));
  });
}

void CpuBackend::choose_keys(const Step& step, const KeyChoice& choice) {
  constexpr int kTaskGroups = 512;
  sparse_rows_.clear();
  for (int row = 0; row < step.row_count; ++row) {
    if (choice.keys.seen_by(step.rows[row]) > choice.top_k) sparse_rows_.push_back(row);
  }
  const int most = step.max_context / choice.keys.rows.ratio;
  const auto scores = [&](int turn) { return key_scores_.data<float>() + ptrdiff_t{turn} * most; };
  for (std::span<const int> left = sparse_rows_; !left.empty();) {
    const auto count = static_cast<int>(std::min(left.size(), score_floats_ / most));
    // Neighbouring tasks read the same keys.
    pool_.for_each_in_runs(count * ceil_div(most, kTaskGroups), [&](int task, int) {
      const int row = left[task % count];
      const int first = task / count * kTaskGroups;
      const Range groups{first, std::min(first + kTaskGroups, choice.keys.seen_by(step.rows[row]))};
      kernels_.score_keys(step, choice, row, groups, scores(task % count) + first);
    });
    pool_.for_each(count, [&](int turn, int) {
      choose_best(std::span(scores(turn), choice.keys.seen_by(step.rows[left[turn]])),
                  std::span(choice.chosen + ptrdiff_t{left[turn]} * choice.top_k, choice.top_k));
    });
    left = left.subspan(count);
  }
}

void CpuBackend::sparse_attention(const Step& step, const Attention& layer, const SparseKeys& keys, Rows qkv,
                                  Rows out) {
  append_keys(step, layer, qkv);
  sparse_rows_.clear();
  for (const Range& rows : std::span(step.sequences, step.sequence_count)) {
    int row = rows.begin;
    while (row < rows.end && keys.are_all(SparseKeys::context_of(step.rows[row]))) ++row;
    if (row > rows.begin) add_attention_tasks(step, layer, {rows.begin, row}, qkv, out);
    for (; row < rows.end; ++row) sparse_rows_.push_back(row);
  }
  run_attention_tasks();
  const int kv_heads = layer.kv_heads.size();
  const int gatherings = static_cast<int>(sparse_rows_.size()) * kv_heads;
  const int sharers = layer.latent > 0 ? ceil_div(pool_.size(), std::max(gatherings, 1)) : 1;
  pool_.for_each(gatherings * sharers, [&](int task, int member) {
    const int index = sparse_rows_[task / sharers / kv_heads];
    const int kv_head = task / sharers % kv_heads;
    const Range all = layer.readers(kv_head);
    const Range share = even_part(all.size(), sharers, task % sharers);
    if (share.size() == 0) return;
    const Range readers{all.begin + share.begin, all.begin + share.end};
    std::byte* gathered = gathered_keys_.data() + gathered_bytes_ * member;
    gather_keys(step, layer, keys, index, kv_head, gathered);

    BatchRow last;
    last.position = keys.count(layer, step.rows[index]) - 1;
    std::vector<std::byte*> pages(last.position / kPageTokens + 1);
    for (size_t page = 0; page < pages.size(); ++page) pages[page] = gathered + layer.head_bytes() * page;
    const Attention dense = gathered_layer(layer, readers);
    for (int first = 0; first < readers.size(); first += kAttentionRows) {
      kernels_.attend(
          {.layer = &dense,
           .kv_heads = dense.kv_heads,
           .queries = {first, std::min(first + kAttentionRows, readers.size())},
           .rows = &last,
           .pages = pages.data(),
           .qkv = qkv.rows(index, 1).columns(readers.begin * layer.head_stride, readers.size() * layer.head_stride),
           .out = out.rows(index, 1).columns(readers.begin * layer.value_width(), readers.size() * layer.value_width()),
           .scratch = scratch(member)});
    }
  });
}

}  // namespace shardwise::cpu
