#include "model/images.hpp"

#include <algorithm>
#include <span>

namespace shardwise {
namespace {

void clear(const StepContext& step, Rows rows) { step.backend.embed(step, {}, {}, rows); }

void upload_plane(const StepContext& step, const ImageRows& image, int plane, Rows sums) {
  if (step.collective.rank() != 0 || plane >= image.planes) return;
  const std::span values(image.features.get() + plane * image.plane_floats, size_t{1} * image.rows.size() * sums.width);
  step.backend.upload(std::as_bytes(values), sums.at(image.rows.begin, 0));
}

}  // namespace

void place_images(const StepContext& step, Partials embeddings) {
  for (const ImageRows& image : step.batch.images) {
    clear(step, embeddings.first.rows(image.rows.begin, image.rows.size()));
    upload_plane(step, image, 0, embeddings.first);
  }
}

bool images_add_to(const Batch& batch, int layer) {
  return std::ranges::any_of(batch.images, [&](const ImageRows& image) { return image.planes > layer + 1; });
}

BlockOutput image_features(const StepContext& step, int layer) {
  const Partials sums = step.partials();
  clear(step, sums.all());
  for (const ImageRows& image : step.batch.images) upload_plane(step, image, layer + 1, sums.first);
  return {sums};
}

}  // namespace shardwise
