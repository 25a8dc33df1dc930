// The CPU back end's operations on attention's heads.

#include <algorithm>
#include <cmath>

#include "cpu/backend.hpp"

namespace shardwise::cpu {
namespace {

/// For a task of one token, whose parts' results follow each other.
void join_attention_parts(const AttentionTask& task, int parts, const float* results) {
  const ptrdiff_t width = task.layer->value_width();
  const size_t apart = attention_part_floats(task.layer->head_stride);
  float* out = task.out.row<float>(0) + (task.layer->readers(task.kv_heads).begin + task.queries.begin) * width;
  for (int query = 0; query < task.queries.size(); ++query, results += width + 2, out += width) {
    float largest = results[width];
    for (int part = 1; part < parts; ++part) largest = std::max(largest, results[part * apart + width]);
    float total = 0;
    std::fill_n(out, width, 0.0F);
    for (int part = 0; part < parts; ++part) {
      const float* own = results + part * apart;
      const float weight = std::exp2(own[width] - largest);
      total += weight * own[width + 1];
      for (int d = 0; d < width; ++d) out[d] += weight * own[d];
    }
    for (int d = 0; d < width; ++d) out[d] /= total;
  }
}

}  // namespace

void CpuBackend::sum_head_squares(const HeadRules& rules, Rows qkv, Rows out) {
  pool_.for_each(out.count, [&](int row, int) {
    for (int column = 0; column < out.width; ++column) {
      const ptrdiff_t head = row < qkv.count ? rules.head_for(column) : -1;
      out.row<float>(row)[column] =
          head < 0 ? 0 : kernels_.sum_squares(qkv.row<float>(row) + head * rules.head_stride, rules.head_stride);
    }
  });
}

void CpuBackend::norm_spanning_heads(const HeadRules& rules, Rows qkv, int row) const {
  float* values = qkv.row<float>(row);
  for (const bool of_queries : {true, false}) {
    const Norm& norm = of_queries ? rules.query_norm : rules.key_norm;
    const float scale =
        1 / std::sqrt(rules.spanning.sum(row, of_queries) / static_cast<float>(norm.width) + norm.epsilon);
    const int count = (of_queries ? rules.heads : rules.kv_heads) * rules.head_stride;
    const auto* weights = reinterpret_cast<const float*>(norm.weight);
    for (int i = 0; i < count; ++i) values[i] = values[i] * scale * (weights[i] + norm.offset);
    values += count;
  }
}

void CpuBackend::norm_each_head(const HeadRules& rules, Rows qkv, int row) const {
  const int values = rules.heads + rules.kv_heads;
  for (int index = 0; index < values + rules.kv_heads; ++index) {
    const Norm& norm = index < rules.heads ? rules.query_norm : index < values ? rules.key_norm : rules.value_norm;
    const Rows head = qkv.columns(index * rules.head_stride, rules.head_stride);
    if (norm.weight != nullptr && (index >= values || !rules.spans()))
      kernels_.update_row(nullptr, 0, {head, head, norm}, row);
  }
}

void CpuBackend::adjust_heads(const Step& step, const HeadRules& rules, Rows qkv) {
  pool_.for_each(qkv.count, [&](int row, int) {
    const std::span all(qkv.row<float>(row), qkv.width);
    const auto queries = all.first(size_t{1} * rules.heads * rules.head_stride);
    const auto keys = all.subspan(queries.size(), size_t{1} * rules.kv_heads * rules.head_stride);
    if (rules.values_from_keys) std::ranges::copy(keys, keys.data() + keys.size());
    if (rules.limit > 0) {
      for (float& value : all) value = std::clamp(value, -rules.limit, rules.limit);
    }
    if (rules.spans()) norm_spanning_heads(rules, qkv, row);
    norm_each_head(rules, qkv, row);
    if (rules.temperature.gain == 0) return;
    const float temperature = rules.temperature.at(step.rows[row].position_id);
    for (float& value : queries) value *= temperature;
  });
}

void CpuBackend::append_latents(const Step& step, const LatentEntry& entry, Rows projected) {
  const Attention& layer = entry.layer;
  const Rows latents = projected.columns(layer.head_stride - layer.latent, layer.latent);
  const Rows queries = projected.columns(layer.head_stride, padded(entry.query_norm.width));
  pool_.for_each(step.row_count, [&](int index, int) {
    const BatchRow& row = step.rows[index];
    if (entry.query_norm.weight != nullptr)
      kernels_.update_row(nullptr, 0, {queries, queries, entry.query_norm}, index);
    kernels_.update_row(nullptr, 0, {latents, latents, entry.latent_norm}, index);
    kernels_.rotate_head(layer.rotary_layout, layer.rotary_pairs,
                         layer.rotary + ptrdiff_t{2} * index * layer.rotary_pairs, projected.row<float>(index));
    kernels_.store_latent(layer, projected.row<float>(index), step.pages[layer.page_of(row.page_table, row.position)],
                          row.position % kPageTokens);
  });
}

void CpuBackend::multiply_heads(Rows in, const HeadLinear& layer, Rows out) {
  const Matrix& all = layer.weight;
  const bool rounds = kernels_.takes_pairs(all.dtype);
  const Rows rounded{staged_inputs_.data(), DType::BFloat16, layer.heads * in.count, all.inputs,
                     all.inputs + kSpareInputs};
  pool_.for_each(in.count, [&](int row, int) {
    for (ptrdiff_t head = 0; head < layer.heads; ++head) {
      const float* from = in.row<float>(row) + head * layer.in_stride();
      float* turned = out.row<float>(row) + head * layer.out_stride();
      std::copy_n(from + all.inputs, layer.turned, turned);
      kernels_.rotate_head(layer.rotary_layout, layer.rotary_pairs,
                           layer.rotary + ptrdiff_t{2} * row * layer.rotary_pairs, turned);
      if (!rounds) continue;
      auto* staged = rounded.row<uint16_t>(static_cast<int>(head) * in.count + row);
      kernels_.round_to_bfloat16(from, all.inputs, staged);
      std::fill_n(staged + all.inputs, kSpareInputs, 0);
    }
  });

  const int outputs = layer.outputs();
  const int column_blocks = ceil_div(outputs, kTaskOutputs);
  const int row_blocks = ceil_div(in.count, kTaskRows);
  pool_.for_each_in_runs(row_blocks * layer.heads * column_blocks, [&](int index, int member) {
    const int first = index % column_blocks * kTaskOutputs;
    const int head = index / column_blocks % layer.heads;
    const Range rows = even_part(in.count, row_blocks, index / column_blocks / layer.heads);
    const Rows inputs =
        rounds ? rounded.rows(head * in.count, in.count) : in.columns(head * layer.in_stride(), all.inputs);
    kernels_.linear(
        {.in = inputs.rows(rows.begin, rows.size()),
         .layer = {.weight = {all.data + all.row_bytes() * head * outputs, all.dtype, outputs, all.inputs}},
         .outputs = {first, std::min(first + kTaskOutputs, outputs)},
         .out = out.rows(rows.begin, rows.size()).columns(head * layer.out_stride() + layer.turned, outputs),
         .scratch = scratch(member)});
  });
}

void CpuBackend::append_keys(const Step& step, const Attention& layer, Rows qkv) {
  if (!layer.appends && layer.rotary_pairs == 0) return;
  const int row_blocks = ceil_div(step.row_count, kPanel);
  pool_.for_each_in_runs(layer.kv_heads.size() * row_blocks, [&](int task, int) {
    const int kv_head = task / row_blocks;
    const int first = task % row_blocks * kPanel;
    for (int index = first; index < std::min(first + kPanel, step.row_count); ++index) {
      const BatchRow& row = step.rows[index];
      kernels_.append(layer, kv_head, qkv.row<float>(index), layer.rotary + ptrdiff_t{2} * index * layer.rotary_pairs,
                      step.pages[layer.page_of(row.page_table, row.position)], row.position % kPageTokens);
    }
  });
}

void CpuBackend::attention(const Step& step, const Attention& layer, Rows qkv, Rows out) {
  append_keys(step, layer, qkv);
  for (const Range& rows : std::span(step.sequences, step.sequence_count))
    add_attention_tasks(step, layer, rows, qkv, out);
  run_attention_tasks();
}

void CpuBackend::add_attention_tasks(const Step& step, const Attention& layer, Range rows, Rows qkv, Rows out) {
  const int kv_heads = layer.kv_heads.size();

  // Decoding waits for memory. Neighbouring heads lie together in a page, and long reads are faster than short ones.
  const int most_heads = std::max(kAttentionRows / layer.group, 1);
  const int decoding_runs = std::clamp(pool_.size(), ceil_div(kv_heads, most_heads), kv_heads);
  const int runs = rows.size() == 1 ? decoding_runs : kv_heads;
  for (int run = 0; run < runs; ++run) {
    const Range heads = even_part(kv_heads, runs, run);
    const int queries = rows.size() * layer.readers(heads).size();
    // Latents are one head, whose arithmetic takes longer than its reading. So threads share its queries.
    const int sharers = layer.latent > 0 ? ceil_div(pool_.size(), step.sequence_count) : 1;
    const int each = std::min(kAttentionRows, ceil_div(queries, sharers));
    for (int first = 0; first < queries; first += each) {
      attention_tasks_.push_back({.layer = &layer,
                                  .kv_heads = heads,
                                  .queries = {first, std::min(first + each, queries)},
                                  .rows = step.rows + rows.begin,
                                  .pages = step.pages + layer.page_of(step.rows[rows.begin].page_table, 0),
                                  .qkv = qkv.rows(rows.begin, rows.size()),
                                  .out = out.rows(rows.begin, rows.size())});
    }
  }
}

// With few key/value heads, threads would be idle or wait for the slowest. Parts round otherwise than one running
// softmax.
int CpuBackend::attention_parts() const {
  constexpr int kLeastKeys = 256;  // Of a part.
  if (reproducible_ || attention_tasks_.empty()) return 1;
  int parts = most_attention_parts(pool_.size()) / static_cast<int>(attention_tasks_.size());
  for (const AttentionTask& task : attention_tasks_) {
    const BatchRow& row = task.rows[0];
    const int keys = std::min(row.position + 1, row.key_limit) - task.layer->first_visible(row.position);
    parts = std::min(parts, task.qkv.count == 1 ? keys / kLeastKeys : 1);
  }
  return std::max(parts, 1);
}

void CpuBackend::run_attention_tasks() {
  const auto count = static_cast<int>(attention_tasks_.size());
  const int parts = attention_parts();
  const auto partial = [&](int index) {
    return attention_parts_.data<float>() + index * attention_part_floats(attention_tasks_.front().layer->head_stride);
  };
  // Backwards, because later queries see more keys and long tasks should start first.
  const auto attend = [&](int index, int member) {
    AttentionTask task = attention_tasks_[count - 1 - index / parts];
    task.scratch = scratch(member);
    task.part = index % parts;
    task.parts = parts;
    if (parts > 1) task.partial = partial(index);
    kernels_.attend(task);
  };
  if (parts == 1) {
    pool_.for_each(count, attend);
  } else {
    pool_.for_each_in_runs(count * parts, attend);  // Each part prefetches the next one's first page.
    pool_.for_each(count, [&](int index, int) {
      join_attention_parts(attention_tasks_[count - 1 - index], parts, partial(index * parts));
    });
  }
  attention_tasks_.clear();
}

}  // namespace shardwise::cpu
