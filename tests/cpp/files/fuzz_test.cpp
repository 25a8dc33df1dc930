// Seeded mutations of everything that the engine parses. Each must read as the original, or be refused.

#include <array>
#include <cstdlib>
#include <cstring>
#include <nlohmann/json.hpp>

#include "core/checksum.hpp"
#include "saved_model.hpp"

namespace shardwise {
namespace {

using Json = nlohmann::json;

class Fuzz : public InFolder {
 protected:
  void SetUp() override {
    save_values({folder, {{"config.json", "{}"}}}, spec, values, 2);
    manifest = read_file(folder / kManifestName);
  }

  /// --gtest_shuffle --gtest_repeat=N gives each repetition another seed.
  static uint32_t seed() { return GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed() : 0; }

  size_t below(size_t limit) { return random() % limit; }

  template <class List>
  auto one_of(const List& list) {
    return list[below(list.size())];
  }

  std::string with_bytes_changed(std::string text) {
    const size_t at = below(text.size());
    const size_t length = 1 + below(40);
    switch (below(5)) {
      case 0:
        return text.substr(0, at);
      case 1:
        return text.erase(at, length);
      case 2:
        return text.insert(at, text.substr(below(text.size()), length));
      case 3:
        return text.insert(at, std::string(one_of(std::array{1, 20, 100'000}), one_of(std::string_view("[{9-\"\\"))));
      default:
        text[at] = static_cast<char>(text[at] ^ (1 << below(8)));
        return text;
    }
  }

  /// Valid JSON gets past the parser, to the checks behind it.
  std::string with_value_changed(const std::string& text) {
    static const Json odd = Json::parse(R"([0, 1, -1, 2, 17, 65536, 2147483647, 2147483648, 9223372036854775807,
      18446744073709551615, 1e300, 0.5, null, true, "", "..", "../x", "/", "a\u0000b", "float16", [], {}, [[0, 1]],
      [0, 2147483647], [5, 4], {"outputs": [0, 2147483647], "inputs": [0, 2147483647]}])");
    Json json = Json::parse(text);
    Json* place = &json;
    Json* parent = nullptr;
    while (place->is_structured() && !place->empty() && (parent == nullptr || below(5) > 0)) {
      parent = std::exchange(place, &*std::next(place->begin(), static_cast<ptrdiff_t>(below(place->size()))));
    }
    if (const size_t choice = below(8); choice == 0) {
      parent->erase(parent->begin());
    } else if (choice == 1 && parent->is_array()) {
      parent->push_back(Json(*place));
    } else {
      *place = one_of(odd);
    }
    return json.dump();
  }

  void check(const std::string& blamed) {
    try {
      ASSERT_TRUE(read_values(ShardedFolder(folder)) == values);
    } catch (const Error& error) {
      ++refused;
      ASSERT_EQ(error.kind(), ErrorKind::Checkpoint) << error.what();
      ASSERT_NE(std::string(error.what()).find(blamed), std::string::npos) << error.what();
    }
  }

  static constexpr int kRounds = 2000;
  const ModelSpec spec = small_spec();
  const Values values = random_values(spec, 0);
  std::mt19937 random{seed()};
  std::string manifest;
  int refused = 0;
};

TEST_F(Fuzz, Manifests) {
  for (int round = 0; round < kRounds && !HasFailure(); ++round) {
    write_file(folder / kManifestName, round % 2 ? with_bytes_changed(manifest) : with_value_changed(manifest));
    check(folder);
  }
  EXPECT_GT(refused, kRounds / 2);
}

TEST_F(Fuzz, RankFiles) {
  const std::filesystem::path path = folder / Manifest::parse(manifest, "").ranks[1].path;
  const std::string original = read_file(path);
  for (int round = 0; round < kRounds / 4 && !HasFailure(); ++round) {
    write_file(path, with_bytes_changed(original));
    check(path);
  }
  EXPECT_EQ(refused, kRounds / 4);
}

TEST_F(Fuzz, HeadersWithMatchingChecksums) {
  Manifest forged = Manifest::parse(manifest, "");
  RankFile& file = forged.ranks[1];
  const std::string original = read_file(folder / file.path);
  uint64_t length = 0;
  std::memcpy(&length, original.data(), sizeof(length));
  const std::string header = original.substr(sizeof(length), length);
  const std::string data = original.substr(sizeof(length) + length);

  for (int round = 0; round < kRounds / 4 && !HasFailure(); ++round) {
    const std::string changed = round % 2 ? with_bytes_changed(header) : with_value_changed(header);
    length = changed.size();
    write_file(folder / file.path,
               str_cat(std::string(reinterpret_cast<char*>(&length), sizeof(length)), changed, data));
    file.bytes = sizeof(length) + length + data.size();
    file.header_checksum = checksum(changed);
    write_file(folder / kManifestName, forged.text());
    check(file.path);
  }
  EXPECT_GT(refused, kRounds / 8);
}

// Other people's files reach the engine as views, whose sizes are whatever the file claimed.
TEST_F(Fuzz, Views) {
  constexpr std::array<int64_t, 12> kSizes{1, 1, 1, 2, 3, 7, 0, -1, 64, INT32_MAX, int64_t{1} << 32, INT64_MAX};
  const std::vector<float> memory(64);
  int accepted = 0;
  for (int round = 0; round < 20 * kRounds; ++round) {
    SourceTensor view{.storage = borrow_memory(memory.data(), sizeof(float) * memory.size()),
                      .dtype = one_of(std::array{DType::Float32, DType::Float16}),
                      .offset = static_cast<size_t>(one_of(kSizes))};
    for (size_t axis = below(5); axis > 0; --axis) {
      view.shape.push_back(one_of(kSizes));
      view.strides.push_back(one_of(kSizes));
    }
    try {
      const auto [outputs, inputs] = view.checked_size();
      const Rows corner = dense_rows(nullptr, DType::Float32, std::min(outputs, 9), std::min(inputs, 9));
      std::vector<float> out(static_cast<size_t>(corner.count) * corner.width, 1);
      view.read(outputs - corner.count, inputs - corner.width,
                dense_rows(out.data(), corner.dtype, corner.count, corner.width));
      ASSERT_EQ(out, std::vector<float>(out.size()));
      ++accepted;
    } catch (const Error& error) {
      ASSERT_EQ(error.kind(), ErrorKind::Checkpoint) << error.what();
    }
  }
  EXPECT_GT(accepted, kRounds / 2);
}

}  // namespace
}  // namespace shardwise
