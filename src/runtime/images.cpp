#include "runtime/images.hpp"

#include <algorithm>

#include "core/errors.hpp"

namespace shardwise {
namespace {

/// Under M-RoPE, an image takes as many positions as its longer side has tokens.
int positions_of(const Image& image) {
  return image.columns > 0 ? std::max(image.columns, image.tokens / image.columns) : image.tokens;
}

void validate_image(const Image& image, const ModelSpec& model) {
  if (image.columns < 0 || (image.columns > 0 && image.tokens % image.columns != 0))
    fail(ErrorKind::Input, "an image's ", image.tokens, " tokens do not fill rows of ", image.columns);
  const auto is_scaled = [](const RotarySpec* rotary) { return rotary->scaling != RotaryScaling::Fixed; };
  if (image.columns > 0 && std::ranges::any_of(model.all<RotarySpec>(), is_scaled))
    fail(ErrorKind::Input, "images cannot be placed under dynamic or longrope scaling; use yarn, or send only text");
  const auto most_planes = model.norm_placement == NormPlacement::Before ? std::ssize(model.layers) + 1 : 1;
  if (image.planes < 1 || image.planes > most_planes)
    fail(ErrorKind::Input, "an image has ", image.planes, " planes of features; the model takes 1 to ", most_planes);
  if (image.features && image.features->size() != size_t{1} * image.planes * image.tokens * padded(model.hidden))
    fail(ErrorKind::Input, "an image's features do not have the model's width of ", model.hidden);
}

}  // namespace

void validate_images(std::span<const PlacedImage> images, int length, const ModelSpec& model) {
  if (!images.empty() && (!model.causal || model.embedding != model.hidden || model.learned_positions))
    fail(ErrorKind::Input, "this model takes no images; send only text");
  int end = 0;
  for (const auto& [first, image] : images) {
    if (first < end || image.tokens < 1 || image.tokens > length - first) {
      fail(ErrorKind::Input, "an image of ", image.tokens, " tokens cannot start at token ", first, " of ", length,
           "; images must follow each other within the prompt");
    }
    end = first + image.tokens;
    validate_image(image, model);
  }
}

// Forgetting an image only costs its cached pages. Those are long gone by the time that its id comes round again.
int32_t ImageIds::id_of(const Image& image) {
  constexpr size_t kMostKnown = 1 << 16;
  if (known_.size() == kMostKnown) known_.clear();
  const auto [entry, is_new] = known_.try_emplace({image.digest, image.tokens, image.columns});
  if (is_new) entry->second = last_ = last_ == INT32_MIN ? -1 : last_ - 1;
  return entry->second;
}

std::vector<int32_t> PromptImages::named(std::vector<int32_t> prompt, ImageIds& ids) const {
  for (const auto& [first, image] : images_) std::fill_n(prompt.begin() + first, image.tokens, ids.id_of(image));
  return prompt;
}

Range PromptImages::uncut_at(int position) const {
  if (model_.images.two_way == TwoWayLayers::None) return {};
  const auto cut = std::ranges::find_if(
      images_, [&](const PlacedImage& placed) { return placed.first < position && position < placed.span().end; });
  return cut != images_.end() ? cut->span() : Range{};
}

int PromptImages::longest_uncut() const {
  int longest = 0;
  for (const PlacedImage& placed : images_) longest = std::max(longest, uncut_at(placed.first + 1).size());
  return longest;
}

void PromptImages::add_to(Batch& batch, Range positions) const {
  if (images_.empty()) return;
  const int to_row = static_cast<int>(batch.rows.size()) - positions.end;
  const size_t width = padded(model_.hidden);
  int shift = 0;  // Of the text's position ids.
  int next = positions.begin;
  const auto shift_text_before = [&](int end) {
    for (; next < std::min(end, positions.end); ++next)
      std::ranges::fill(batch.rows[next + to_row].rotary_offsets, shift);
  };
  for (const PlacedImage& placed : images_) {
    const Image& image = placed.image;
    const Range own = overlap(placed.span(), positions);
    shift_text_before(placed.span().end);
    for (int position = own.begin; position < own.end; ++position) {
      BatchRow& row = batch.rows[position + to_row];
      const int index = position - placed.first;
      row.rest_of_image = own.end - 1 - position;
      if (model_.images.table_token >= 0) row.token = model_.images.table_token;
      if (image.columns == 0) continue;
      row.rotary_offsets[0] -= index;
      row.rotary_offsets[1] += index / image.columns - index;
      row.rotary_offsets[2] += index % image.columns - index;
    }
    shift += positions_of(image) - image.tokens;
    if (own.size() <= 0) continue;
    const float* first = image.features ? image.features->data() + width * (own.begin - placed.first) : nullptr;
    batch.images.push_back({.rows = {own.begin + to_row, own.end + to_row},
                            .planes = image.planes,
                            .features = {image.features, first},
                            .plane_floats = width * image.tokens});
  }
  shift_text_before(positions.end);
}

}  // namespace shardwise
