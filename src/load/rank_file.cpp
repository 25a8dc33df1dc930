#include "load/rank_file.hpp"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "core/checksum.hpp"
#include "core/errors.hpp"
#include "core/file.hpp"
#include "load/spec_json.hpp"

namespace shardwise {
namespace {

using Json = nlohmann::json;

constexpr const char* kChecksums = "row_crc32c";

/// Where a slice lies, from the end of the header on. A vector is stored as one row.
struct Place {
  StoredType dtype;
  bool is_vector = false;
  size_t rows = 0;
  size_t row_bytes = 0;
  size_t offset = 0;
  size_t first_checksum = 0;  // Counted in checksums.

  size_t bytes() const { return rows * row_bytes; }
};

/// The checksums come first, and then the slices in the order of their names. So the manifest settles the layout.
struct FileLayout {
  std::map<std::string, Place> places;
  size_t checksums = 0;
  size_t bytes = 0;

  FileLayout(const RankFile& file, DType model_type, const CanonicalTensors& tensors) {
    for (const auto& [name, slice] : file.slices) {
      const auto found = tensors.find(name);
      const CanonicalTensor tensor = found != tensors.end() ? found->second : CanonicalTensor{};
      const size_t rows = tensor.is_vector ? 1 : slice.outputs.size();
      const StoredType dtype = tensor.stored_type(model_type);
      places[name] = {.dtype = dtype,
                      .is_vector = tensor.is_vector,
                      .rows = rows,
                      .row_bytes = size_of(dtype) * (slice.outputs.size() / rows) * slice.inputs.size(),
                      .first_checksum = checksums};
      checksums += rows;
    }
    bytes = sizeof(uint32_t) * checksums;
    for (auto& [name, place] : places) {
      place.offset = bytes;
      if (place.row_bytes > SIZE_MAX / place.rows || __builtin_add_overflow(bytes, place.bytes(), &bytes))
        bytes = SIZE_MAX;
    }
  }
};

const char* safetensors_name(StoredType type) {
  if (type.is_block()) return "U8";
  switch (type.number) {
    case DType::Float32:
      return "F32";
    case DType::Float16:
      return "F16";
    case DType::BFloat16:
      return "BF16";
  }
  __builtin_unreachable();
}

/// It repeats all that the manifest says of the file, so that neither can be changed or swapped unnoticed.
Json header_of(const Manifest& manifest, int rank, const FileLayout& layout) {
  const RankFile& file = manifest.ranks[rank];
  const auto entry = [](const char* type, const Json& shape, size_t offset, size_t bytes) {
    return Json{{"dtype", type}, {"shape", shape}, {"data_offsets", {offset, offset + bytes}}};
  };
  Json header{{"__metadata__",
               {{"id", manifest.id},
                {"rank", str_cat(rank, " of ", manifest.ranks.size())},
                {"spec", spec_to_text(manifest.spec)},
                {"slices", slices_to_json(file.slices).dump()}}},
              {kChecksums, entry("U32", Json::array({layout.checksums}), 0, sizeof(uint32_t) * layout.checksums)}};
  for (const auto& [name, slice] : file.slices) {
    Json shape = Json::array({slice.outputs.size()});
    const Place& place = layout.places.at(name);
    if (!place.is_vector) shape.push_back(slice.inputs.size());
    if (place.dtype.is_block()) shape.push_back(size_of(place.dtype));
    header[name] = entry(safetensors_name(place.dtype), shape, place.offset, place.bytes());
  }
  return header;
}

/// One slice's bytes. It reads whole rows, and hands out none whose checksum is wrong.
class CheckedRows final : public Storage {
 public:
  CheckedRows(std::shared_ptr<Storage> file, std::string tensor, size_t data_start, const Place& place)
      : file_(std::move(file)), tensor_(std::move(tensor)), data_start_(data_start), place_(place) {}

  const std::string& name() const override { return file_->name(); }
  size_t size() const override { return place_.bytes(); }

  void read(size_t offset, size_t bytes, std::byte* to) const override {
    while (bytes > 0) {
      const size_t count = read_some(offset, bytes, to);
      offset += count;
      bytes -= count;
      to += count;
    }
  }

 private:
  static constexpr size_t kMaxRows = 256;
  static constexpr size_t kCachedBytes = 256 << 10;  // Summed before they leave the second-level cache.

  size_t read_some(size_t offset, size_t bytes, std::byte* to) const {
    const size_t row = offset / place_.row_bytes;
    const size_t skipped = offset % place_.row_bytes;
    if (skipped == 0 && bytes >= place_.row_bytes) {
      const size_t rows = std::clamp<size_t>(std::min(bytes, kCachedBytes) / place_.row_bytes, 1, kMaxRows);
      read_rows(row, rows, to);
      return rows * place_.row_bytes;
    }
    std::vector<std::byte> whole(place_.row_bytes);
    read_rows(row, 1, whole.data());
    const size_t count = std::min(bytes, place_.row_bytes - skipped);
    std::memcpy(to, whole.data() + skipped, count);
    return count;
  }

  void read_rows(size_t first, size_t count, std::byte* to) const {
    uint32_t stored[kMaxRows];
    uint32_t found[kMaxRows];
    file_->read(data_start_ + sizeof(uint32_t) * (place_.first_checksum + first), sizeof(uint32_t) * count,
                reinterpret_cast<std::byte*>(stored));
    file_->read(data_start_ + place_.offset + first * place_.row_bytes, count * place_.row_bytes, to);
    checksum_blocks(to, place_.row_bytes, {found, count});
    if (std::equal(stored, stored + count, found)) return;
    fail(ErrorKind::Checkpoint, name(), " is damaged: tensor ", tensor_,
         " does not match its checksum; copy the file again, or save the model again");
  }

  std::shared_ptr<Storage> file_;
  std::string tensor_;
  size_t data_start_;
  Place place_;
};

std::string read_header(const Storage& stored, const RankFile& file) {
  const auto refuse = [&](const auto&... problem) {
    fail(ErrorKind::Checkpoint, stored.name(), problem..., "; copy the file again, or save the model again");
  };
  if (stored.size() != file.bytes) refuse(" has ", stored.size(), " bytes where the manifest says ", file.bytes);
  constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The limit of safetensors.
  uint64_t length = UINT64_MAX;
  if (stored.size() >= sizeof(length)) stored.read(0, sizeof(length), reinterpret_cast<std::byte*>(&length));
  if (length > kMaxHeaderBytes || sizeof(length) + length > stored.size())
    refuse(" claims a header of ", length, " bytes");
  std::string header = stored.read_text(sizeof(length), length);
  if (checksum(header) != file.header_checksum) refuse(" has a header that does not match the manifest's checksum");
  return header;
}

/// Null, which describes no manifest, if it is not JSON.
Json parse_header(const std::string& text) {
  try {
    return parse_json(text);
  } catch (const std::exception&) {
    return nullptr;
  }
}

// Both are compared as values, since another release may print a number in another way.

bool same_spec(const Json& header, const Manifest& manifest) {
  try {
    const auto spec = header.at("__metadata__").at("spec").get<std::string>();
    return spec_from_json(parse_json(spec), manifest.version) == manifest.spec;
  } catch (const std::exception&) {
    return false;
  }
}

bool same_but_for_spec(Json found, Json expected) {
  try {
    for (Json* header : {&found, &expected}) {
      Json& metadata = header->at("__metadata__");
      metadata.erase("spec");
      metadata.at("slices") = parse_json(metadata.at("slices").get<std::string>());
    }
    return found == expected;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

void write_rank_file(const std::filesystem::path& folder, Manifest& manifest, const CanonicalTensors& canonical,
                     int rank, SliceReader read) {
  constexpr size_t kBandBytes = 4 << 20;
  RankFile& file = manifest.ranks[rank];
  const FileLayout layout(file, manifest.dtype, canonical);
  std::string header = header_of(manifest, rank, layout).dump();
  header.resize(round_up<size_t>(header.size(), 8), ' ');
  const uint64_t length = header.size();
  const size_t data_start = sizeof(length) + length;

  NewFile out(folder / file.path);
  out.write(0, std::as_bytes(std::span(&length, 1)));
  out.write(sizeof(length), std::as_bytes(std::span(header)));
  std::vector<uint32_t> sums(layout.checksums);
  std::vector<std::byte> band;
  for (const auto& [name, slice] : file.slices) {
    const Place& place = layout.places.at(name);
    const size_t band_rows = std::max<size_t>(kBandBytes / place.row_bytes, 1);
    for (size_t first = 0; first < place.rows; first += band_rows) {
      const size_t rows = std::min(band_rows, place.rows - first);
      band.resize(rows * place.row_bytes);
      const int outputs = place.is_vector ? slice.outputs.size() : static_cast<int>(rows);
      read(name, slice.outputs.begin + static_cast<int>(first), slice.inputs.begin,
           dense_rows(band.data(), place.dtype, outputs, slice.inputs.size()));
      checksum_blocks(band.data(), place.row_bytes, std::span(sums).subspan(place.first_checksum + first, rows));
      out.write(data_start + place.offset + first * place.row_bytes, band);
    }
  }
  out.write(data_start, std::as_bytes(std::span(sums)));
  out.flush();
  file.bytes = data_start + layout.bytes;
  file.header_checksum = checksum(header);
}

void open_rank_file(const std::filesystem::path& folder, const Manifest& manifest, int rank,
                    CanonicalTensors& canonical, SourceTensors& tensors) {
  const RankFile& file = manifest.ranks[rank];
  const std::shared_ptr<Storage> stored = open_file(folder / file.path);
  const std::string text = read_header(*stored, file);
  const size_t data_start = sizeof(uint64_t) + text.size();
  Json header = parse_header(text);
  const auto require = [&](bool holds) {
    if (holds) return;
    fail(ErrorKind::Checkpoint, (folder / kManifestName).string(), " does not describe ", stored->name(),
         ": it was edited, or belongs to another model; restore it, or save the model again");
  };
  require(same_spec(header, manifest));
  if (canonical.empty()) canonical = canonical_tensors(manifest.spec);
  const FileLayout layout(file, manifest.dtype, canonical);
  require(layout.bytes == stored->size() - data_start &&
          same_but_for_spec(std::move(header), header_of(manifest, rank, layout)));
  for (const auto& [name, slice] : file.slices) {
    const SourceTensor view{.name = name,
                            .storage = std::make_shared<CheckedRows>(stored, name, data_start, layout.places.at(name)),
                            .dtype = layout.places.at(name).dtype,
                            .shape = {slice.outputs.size(), slice.inputs.size()},
                            .strides = {slice.inputs.size(), 1}};
    tensors[name].tiles.push_back({view, slice.outputs.begin, slice.inputs.begin});
  }
}

}  // namespace shardwise
