#pragma once

// The images in a prompt.

#include <map>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "backend/batch.hpp"
#include "model/spec.hpp"

namespace shardwise {

/// What a vision tower has made of one image.
struct Image {
  std::string digest;  // Of all that decides the features. Images with the same one share cached keys and values.
  int tokens = 0;
  int columns = 0;  // Of its grid of tokens, under M-RoPE. With 0, they count positions as text does.
  int planes = 1;   // See ImageRows.
  std::shared_ptr<const std::vector<float>> features;  // [planes, tokens, padded hidden size]

  /// Leaves out the features, which towers on unlike devices may round otherwise.
  template <class Self, class Visit>
  static void visit_fields(Self& image, Visit& visit) {
    visit(image.digest, image.tokens, image.columns, image.planes);
  }
};

struct PlacedImage {
  int first = 0;  // Of its tokens in the prompt.
  Image image;

  Range span() const { return {first, first + image.tokens}; }

  template <class Self, class Visit>
  static void visit_fields(Self& placed, Visit& visit) {
    visit(placed.first, placed.image);
  }
};

/// Throws unless they lie in order within a prompt of `length` tokens, and suit the model.
void validate_images(std::span<const PlacedImage> images, int length, const ModelSpec& model);

/// The ids by which the prefix cache knows images. They are negative, and so no token's.
class ImageIds {
 public:
  int32_t id_of(const Image& image);

 private:
  std::map<std::tuple<std::string, int, int>, int32_t> known_;
  int32_t last_ = 0;
};

/// What its images change about a sequence's rows. The images and the model must outlive it.
class PromptImages {
 public:
  PromptImages(std::span<const PlacedImage> images, const ModelSpec& model) : images_(images), model_(model) {}

  bool empty() const { return images_.empty(); }

  /// The prompt as the prefix cache knows it.
  std::vector<int32_t> named(std::vector<int32_t> prompt, ImageIds& ids) const;

  /// The image that a step must not end inside, if one that ended before `position` would. Otherwise it is empty.
  Range uncut_at(int position) const;

  /// The most tokens of any such image.
  int longest_uncut() const;

  /// Completes the batch's last rows, which have these positions.
  void add_to(Batch& batch, Range positions) const;

 private:
  std::span<const PlacedImage> images_;
  const ModelSpec& model_;
};

}  // namespace shardwise
