// Samples from split logits as backend/shortlist.hpp describes. A block takes one output.

#include "backend/shortlist.hpp"
#include "cuda/kernels/launchers.hpp"
#include "cuda/kernels/sample.cuh"

namespace shardwise::cuda {
namespace {

using namespace sampling;

/// The Team of backend/shortlist.hpp.
struct WholeBlock {
  __device__ static int worker() { return thread_index(); }
  __device__ static int workers() { return block_threads(); }
  __device__ static void sync() { __syncthreads(); }
  __device__ static float max(float value) { return reduce_block(value, Max{}, -INFINITY); }
  __device__ static int sum(int value) { return reduce_block(value, Sum{}, 0); }
  __device__ static uint64_t sum(uint64_t value) { return reduce_block(Weight{value}, Sum{}, Weight{0}); }
  __device__ static Choice best(Choice choice) { return best_in_block(choice); }
  __device__ static int claim(int32_t& counter) { return atomicAdd(&counter, 1); }
};

__global__ void __launch_bounds__(kThreads)
    shortlist_kernel(Step step, Rows logits, int first_token, Rows lists, Rows whole) {
  __shared__ ShortlistDraft draft;
  const int index = static_cast<int>(blockIdx.x);
  const Output output = step.outputs[index];
  const LogitProcessor processor = step.logit_processor(output);
  const NoiseKey noise_key = step.noise_key(output);
  const int place = output.needs_whole_row() ? whole_rows_before(step, index) : -1;
  begin_kernel();
  // Unused words travel too. The barrier after the first scan comes between this and any other write.
  if (thread_index() < lists.width) lists.row<int32_t>(index)[thread_index()] = 0;
  if (place >= 0) return copy_row(logits.rows(index, 1).columns(0, round_up(logits.width, 4)), whole.rows(place, 1));

  auto& list = *reinterpret_cast<Shortlist*>(lists.row<int32_t>(index));
  float* row = logits.row<float>(index);
  Candidates candidates{row, nullptr, logits.width};
  float poison = 0;
  Choice mine = scan(candidates, poison);
  if (__syncthreads_or(poison != 0) != 0) {
    if (thread_index() == 0) list.not_finite = 1;
    return;
  }
  if (output.changes_logits()) {
    processor.apply(row, {first_token, first_token + logits.width}, thread_index(), kThreads, [] { __syncthreads(); });
    mine = scan(candidates, poison);
  }
  const Choice best = best_in_block(mine);
  const SamplingOptions& options = output.options;
  const bool limits_count = options.has_top_k() && options.top_k < logits.width;
  const float kth = limits_count ? top_k_threshold(candidates, options.top_k, best.score, mine.score) : -INFINITY;
  const ShortlistWriter<WholeBlock> writer{.options = options,
                                           .noise_key = noise_key,
                                           .first_token = first_token,
                                           .best = {best.token == INT32_MAX ? 0 : first_token + best.token, best.score},
                                           .kth = kth,
                                           .draft = draft};
  writer.write(candidates, list);
}

__global__ void __launch_bounds__(kThreads) choose_kernel(Step step, Rows lists, const StepHeader* header) {
  const int index = static_cast<int>(blockIdx.x);
  const Output output = step.outputs[index];
  Sampled* results = header->sampled;
  const int position = step.sampled_position(output);
  const NoiseKey noise_key = step.noise_key(output);
  const Rows own_lists = lists_of_output(lists, step.output_count, index);
  begin_kernel();
  if (output.needs_whole_row()) return;
  const Sampled sampled{ShortlistChooser<WholeBlock>{.output = output, .lists = own_lists}.choose(noise_key)};
  if (thread_index() == 0) step.record(index, sampled, position, results);
}

}  // namespace

void shortlist(Stream& stream, const Step& step, Rows logits, int first_token, Rows lists, Rows whole) {
  stream.launch(shortlist_kernel, {dim3(step.output_count), kThreads}, step, logits, first_token, lists, whole);
}

void choose_from_shortlists(Stream& stream, const Step& step, Rows lists, const StepHeader* header) {
  const int entries = lists.count / step.output_count * shortlist_capacity(step.lists_top_k);
  const int threads = min_of(round_up(entries, kWarp), kThreads);
  stream.launch(choose_kernel, {dim3(step.output_count), threads}, step, lists, header);
}

}  // namespace shardwise::cuda
