#include "model/spec.hpp"

#include <algorithm>

namespace shardwise {

std::vector<int> ModelSpec::head_counts() const {
  std::vector<int> counts;
  for (const AttentionSpec* block : all<AttentionSpec>()) counts.push_back(block->heads);
  for (const LatentAttentionSpec* block : all<LatentAttentionSpec>()) counts.push_back(block->heads);
  for (const CompressedAttentionSpec* block : all<CompressedAttentionSpec>()) counts.push_back(block->groups);
  return counts;
}

bool ModelSpec::is_recurrent() const { return !all<ScanSpec>().empty() || !all<ShortConvSpec>().empty(); }

// transformers' embedding module holds a norm without weights, which given embeddings would therefore skip.
bool ModelSpec::takes_embeddings() const {
  return all<LayerInputSpec>().empty() && all<NgramSpec>().empty() &&
         std::ranges::none_of(all<RouterSpec>(), &RouterSpec::by_token) && (!embedding_norm || embedding_norm_weight);
}

std::vector<int> ModelSpec::stage_starts() const {
  std::vector<int> starts;
  int last_choice = 0;
  for (int layer = 0; layer < std::ssize(layers); ++layer) {
    starts.push_back(layer);
    for_each_part<AttentionSpec>(layers[layer], [&](const AttentionSpec& block) {
      while (starts.back() > layer - block.kv_distance) starts.pop_back();
    });
    for_each_part<IndexerSpec>(layers[layer], [&](const IndexerSpec& indexer) {
      if (indexer.top_k > 0 && !indexer.reuses_choice) last_choice = layer;
      while (indexer.reuses_choice && starts.back() > last_choice) starts.pop_back();
    });
  }
  return starts;
}

void ModelSpec::quantize(WeightFormat format) {
  formats.clear();
  for_each_part<WeightFormat>(layers, [&](WeightFormat& own) { own = format; });
  token_format = head_format = format == WeightFormat::Dense ? format : WeightFormat::Int8;
}

void ModelSpec::copy_formats(const ModelSpec& from) {
  formats = from.formats;
  const std::vector<const WeightFormat*> all_formats = from.all<WeightFormat>();
  auto next = all_formats.begin();
  for_each_part<WeightFormat>(*this, [&](WeightFormat& own) {
    if (next != all_formats.end()) own = **next++;
  });
}

// Tables take Int8 beside any format, so that gives way to others of its width.
WeightFormat ModelSpec::narrowest_format() const {
  WeightFormat narrowest = WeightFormat::Dense;
  const auto offer = [&](WeightFormat own) {
    if (is_narrower(own, narrowest) || (narrowest == WeightFormat::Int8 && own != WeightFormat::Dense)) narrowest = own;
  };
  for_each_part<WeightFormat>(*this, offer);
  for (const auto& [module, format] : formats) offer(format.codes);
  return narrowest;
}

}  // namespace shardwise
