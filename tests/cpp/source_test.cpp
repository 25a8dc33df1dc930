#include "load/source.hpp"

#include <numeric>

#include "support.hpp"

namespace shardwise {
namespace {

class Source : public testing::Test {
 protected:
  Source() { std::iota(values.begin(), values.end(), 0.0F); }

  SourceTensor view(int first, std::vector<int64_t> shape, std::vector<int64_t> strides) const {
    return {"w",
            borrow_memory(values.data(), sizeof(float) * values.size()),
            DType::Float32,
            sizeof(float) * first,
            std::move(shape),
            std::move(strides)};
  }

  static std::vector<float> read(const SourceTensor& tensor, int output, int input, int outputs, int inputs) {
    std::vector<float> out(static_cast<size_t>(outputs) * inputs);
    tensor.read(output, input, dense_rows(out.data(), DType::Float32, outputs, inputs));
    return out;
  }

  std::vector<float> values = std::vector<float>(36);
};

TEST_F(Source, ReadsSlicesOfEveryLayout) {
  EXPECT_EQ(read(view(0, {6, 6}, {6, 1}), 1, 2, 2, 3), (std::vector<float>{8, 9, 10, 14, 15, 16}));
  EXPECT_EQ(read(view(0, {6, 6}, {1, 6}), 1, 2, 2, 3), (std::vector<float>{13, 19, 25, 14, 20, 26}));
  // Every second column of a transposed matrix, as where gates and values alternate.
  EXPECT_EQ(read(view(1, {3, 6}, {2, 6}), 1, 2, 2, 3), (std::vector<float>{15, 21, 27, 17, 23, 29}));
  // The keys of two heads, stored [head][query, key, value][2][3], read across the heads' edge.
  EXPECT_EQ(read(view(6, {2, 2, 3}, {18, 3, 1}), 1, 1, 2, 2), (std::vector<float>{10, 11, 25, 26}));
}

TEST_F(Source, AddsALowRankUpdateToAnySlice) {
  const LowRankUpdate update{.left = view(0, {6, 2}, {2, 1}), .right = view(12, {2, 6}, {1, 2}), .scale = 0.5F};
  const TiledTensor tensor{.tiles = {{view(0, {6, 6}, {6, 1})}}, .update = update};
  tensor.check(6, 6);
  std::vector<float> out(6);
  tensor.read(3, 2, dense_rows(out.data(), DType::Float32, 2, 3));
  for (int row = 3; row < 5; ++row) {
    for (int column = 2; column < 5; ++column) {
      const int product = 2 * row * (12 + 2 * column) + (2 * row + 1) * (13 + 2 * column);
      EXPECT_EQ(out[3 * (row - 3) + column - 2], 6 * row + column + 0.5 * product);
    }
  }
  EXPECT_TRUE(fails_with(ErrorKind::Checkpoint, "product is not the 6 x 5", [&] { update.check(6, 5); }));
}

TEST_F(Source, RefusesViewsThatItCannotRead) {
  TiledTensor{{{view(0, {6, 6}, {6, 1})}}}.check(6, 6);
  const auto refused = [](const SourceTensor& tensor, const char* text) {
    return fails_with(ErrorKind::Checkpoint, text, [&] { TiledTensor{{{tensor}}}.check(6, 6); });
  };
  EXPECT_TRUE(refused(view(0, {4, 9}, {9, 1}), "holds 4 x 9"));
  EXPECT_TRUE(refused(view(1, {6, 6}, {6, 1}), "past the end"));
  EXPECT_TRUE(refused(view(0, {6, 6}, {INT64_MAX, 1}), "past the end"));
  EXPECT_TRUE(refused(view(30, {6, 6}, {-6, 1}), "negative"));
  EXPECT_TRUE(refused(view(0, {6, 6}, {5, 2}), "neither axis"));
}

TEST_F(Source, TilesMustCoverTheMatrixOnce) {
  const Tile left{view(0, {2, 2}, {2, 1}), 0, 0};
  const Tile right{view(10, {2, 3}, {1, 2}), 0, 2};
  const TiledTensor both{{left, right}};
  both.check(2, 5);
  std::vector<float> out(6);
  both.read(0, 1, dense_rows(out.data(), DType::Float32, 2, 3));
  EXPECT_EQ(out, (std::vector<float>{1, 10, 12, 3, 11, 13}));

  EXPECT_TRUE(fails_with(ErrorKind::Checkpoint, "4 values in all", [&] { TiledTensor{{left}}.check(2, 5); }));
  EXPECT_TRUE(fails_with(ErrorKind::Checkpoint, "overlaps", [&] { TiledTensor{{left, left}}.check(2, 4); }));
  EXPECT_TRUE(fails_with(ErrorKind::Checkpoint, "from (0, 2) on", [&] { both.check(2, 4); }));
}

}  // namespace
}  // namespace shardwise
