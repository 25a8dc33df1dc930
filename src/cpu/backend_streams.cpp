// The CPU back end's operations on a residual of several streams.

#include <algorithm>
#include <span>

#include "cpu/backend.hpp"

namespace shardwise::cpu {
namespace {

void add_weighted(const float* from, float weight, std::span<float> to) {
  for (size_t i = 0; i < to.size(); ++i) to[i] += weight * from[i];
}

void write_stream(const StreamWrite& job, int row, int stream) {
  const ptrdiff_t width = job.width();
  const std::span to(job.to.row<float>(row) + stream * width, width);
  if (job.from.empty() || job.mixes) {
    std::ranges::fill(to, 0.0F);
  } else if (job.from.data != job.to.data) {
    std::copy_n(job.from.row<float>(row) + stream * width, width, to.begin());
  }
  for (int of = 0; job.mixes && of < job.streams; ++of)
    add_weighted(job.from.row<float>(row) + of * width, job.mixing(row, of, stream), to);
  if (!job.branch.empty()) add_weighted(job.branch.row<float>(row), job.weight(row, stream), to);
}

void write_weights(const StreamCollapse& job, int row) {
  const int count = job.streams;
  float* matrix = job.weights.row<float>(row) + count;
  const auto divide_by_sums = [&](int along, int across, float added_to_sum, float added) {
    for (int line = 0; line < count; ++line) {
      float sum = added_to_sum;
      for (int i = 0; i < count; ++i) sum += matrix[line * across + i * along];
      for (int i = 0; i < count; ++i)
        matrix[line * across + i * along] = matrix[line * across + i * along] / sum + added;
    }
  };
  for (int i = 0; i < (1 + count) * count; ++i) job.weights.row<float>(row)[i] = job.logit(row, count + i);
  for (ptrdiff_t line = 0; line < count; ++line) {
    const std::span cells(matrix + line * count, count);
    const float largest = std::ranges::max(cells);
    for (float& cell : cells) cell = std::exp(cell - largest);
  }
  for (int iteration = 0; iteration < job.iterations; ++iteration) {
    divide_by_sums(1, count, iteration == 0 ? 0 : job.epsilon, iteration == 0 ? job.epsilon : 0);
    divide_by_sums(count, 1, job.epsilon, 0);
  }
}

}  // namespace

void CpuBackend::write_streams(const StreamWrite& job) {
  pool_.for_each(job.to.count, [&](int row, int) {
    for (int stream = 0; stream < job.streams; ++stream) write_stream(job, row, stream);
    for (int first = 0; first < job.normed.width; first += job.norm.width) {
      const float* from = job.to.row<float>(row) + first;
      float* to = job.normed.row<float>(row) + first;
      const float mean = kernels_.sum_squares(from, job.norm.width) / static_cast<float>(job.norm.width);
      const float scale = job.scale / std::sqrt(mean + job.norm.epsilon);
      for (int i = 0; i < job.norm.width; ++i) to[i] = from[i] * scale * norm_weight<float>(job.norm, first + i);
    }
  });
}

void CpuBackend::collapse_streams(const StreamCollapse& job) {
  pool_.for_each(job.out.count, [&](int row, int member) {
    if (!job.weights.empty()) write_weights(job, row);
    job.write_out<float>(LoneWorker{}, row, scratch(member));
  });
}

void CpuBackend::sum_gated_streams(Rows gates, Rows normed, Rows out) {
  pool_.for_each(out.count, [&](int row, int) {
    float* gated = normed.row<float>(row);
    kernels_.gate({.sigmoid = true}, gates.row<float>(row), gated, normed.width);
    const std::span sum(out.row<float>(row), out.width);
    std::copy_n(gated, out.width, sum.begin());
    for (int first = out.width; first < normed.width; first += out.width) add_weighted(gated + first, 1, sum);
  });
}

void CpuBackend::embed_ngrams(const Step& step, const NgramTable& table, Rows out) {
  const ptrdiff_t size = table.weight.inputs;
  pool_.for_each(out.count, [&](int row, int) {
    std::fill_n(out.row<float>(row), out.width, 0.0F);
    if (row >= step.row_count) return;
    table.remember(step, row);
    for (int head = 0; head < table.heads; ++head) {
      if (const std::byte* from = table.row_for(step, row, head))
        convert(from, table.weight.dtype, out.row<float>(row) + head * size, DType::Float32, size);
    }
  });
}

void CpuBackend::inject_ngrams(const Step& step, const NgramInjection& job) {
  const int tasks = step.row_count * job.streams;
  pool_.for_each(
      tasks, [&](int task, int) { job.add_value<float>(LoneWorker{}, step, task / job.streams, task % job.streams); });
  pool_.for_each(tasks, [&](int task, int) {
    job.add_convolution<float>(LoneWorker{}, step, task / job.streams, task % job.streams);
  });
}

}  // namespace shardwise::cpu
