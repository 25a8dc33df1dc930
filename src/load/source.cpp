#include "load/source.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "core/errors.hpp"
#include "core/file.hpp"
#include "load/packed_matrix.hpp"

namespace shardwise {
namespace {

class File final : public Storage {
 public:
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  explicit File(std::string path)
      : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    struct stat status{};
    if (!descriptor_ || fstat(descriptor_.get(), &status) != 0) {
      fail(ErrorKind::Checkpoint, "cannot open ", path_, ": ", last_error(), "; restore the file");
    }
    if (!S_ISREG(status.st_mode)) fail(ErrorKind::Checkpoint, path_, " is not a plain file; restore it");
    size_ = status.st_size;
  }

  const std::string& name() const override { return path_; }
  size_t size() const override { return size_; }

  void read(size_t offset, size_t bytes, std::byte* to) const override {
    for (size_t done = 0; done < bytes;) {
      const ssize_t count = pread(descriptor_.get(), to + done, bytes - done, static_cast<off_t>(offset + done));
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) fail(ErrorKind::Checkpoint, "cannot read ", path_, ": ", last_error());
      if (count == 0) fail(ErrorKind::Checkpoint, path_, " was cut short while it was being read; load it again");
      done += count;
    }
  }

 private:
  std::string path_;
  Descriptor descriptor_;
  size_t size_ = 0;
};

class ScaledBytes final : public Storage {
 public:
  ScaledBytes(std::shared_ptr<Storage> storage, size_t offset, size_t width, std::vector<float> scales)
      : storage_(std::move(storage)), offset_(offset), width_(width), scales_(std::move(scales)) {
    if (offset > storage_->size() || (storage_->size() - offset) / std::max<size_t>(width, 1) < scales_.size())
      fail(ErrorKind::Checkpoint, name(), " is truncated; copy it again");
  }

  const std::string& name() const override { return storage_->name(); }
  size_t size() const override { return kElement * width_ * scales_.size(); }

  void read(size_t offset, size_t bytes, std::byte* to) const override {
    constexpr size_t kAtOnce = 16 << 10;
    int8_t codes[kAtOnce];
    float values[kAtOnce];
    for (size_t at = offset / kElement, end = (offset + bytes) / kElement; at < end;) {
      const size_t count = std::min({end - at, width_ - at % width_, kAtOnce});
      storage_->read(offset_ + at, count, reinterpret_cast<std::byte*>(codes));
      const float scale = scales_[at / width_];
      for (size_t i = 0; i < count; ++i) values[i] = static_cast<float>(codes[i]) * scale;
      convert(values, DType::Float32, to + (at * kElement - offset), DType::Float16, count);
      at += count;
    }
  }

 private:
  static constexpr size_t kElement = size_of(DType::Float16);

  std::shared_ptr<Storage> storage_;
  size_t offset_;
  size_t width_;
  std::vector<float> scales_;
};

/// Any view, as three dimensions.
struct ViewLayout {
  int64_t groups, group_size, inputs;
  int64_t group_stride, output_stride, input_stride;
};

ViewLayout layout_of(const SourceTensor& tensor) {
  const auto& shape = tensor.shape;
  const auto& strides = tensor.strides;
  if (shape.empty() || shape.size() > 3 || strides.size() != shape.size()) {
    fail(ErrorKind::Checkpoint, "tensor ", tensor.name, " has ", shape.size(), " dimensions; a weight has 1 to 3");
  }
  if (shape.size() == 1) return {1, shape[0], 1, 0, strides[0], 1};
  if (shape.size() == 2) return {1, shape[0], shape[1], 0, strides[0], strides[1]};
  return {shape[0], shape[1], shape[2], strides[0], strides[1], strides[2]};
}

/// Calls `visit(first, part)` for each part of `out` whose rows lie evenly apart, from element `first` on.
void for_each_even_part(const ViewLayout& layout, int output, StoredRows out,
                        FunctionRef<void(int64_t, StoredRows)> visit) {
  for (int done = 0; done < out.count;) {
    const int64_t group = (output + done) / layout.group_size;
    const int64_t within = (output + done) % layout.group_size;
    const auto count = static_cast<int>(std::min<int64_t>(out.count - done, layout.group_size - within));
    visit(group * layout.group_stride + within * layout.output_stride, out.rows(done, count));
    done += count;
  }
}

/// Reads rows that are contiguous in storage and `stride` elements apart, from element `first` on.
void read_runs(const SourceTensor& tensor, int64_t first, int64_t stride, StoredRows out) {
  const size_t element = size_of(tensor.dtype);
  const bool one_run = stride == out.width && out.stride == out.width;
  const size_t length = static_cast<size_t>(out.width) * (one_run ? out.count : 1);
  constexpr size_t kScratchBytes = 64 << 10;  // Converted while it is still in the cache.
  std::byte scratch[kScratchBytes];

  for (int run = 0; run < (one_run ? 1 : out.count); ++run) {
    const size_t offset = tensor.offset + (first + run * stride) * element;
    if (tensor.dtype == out.dtype) {
      tensor.storage->read(offset, length * element, out.at(run, 0));
      continue;
    }
    for (size_t done = 0; done < length; done += kScratchBytes / element) {
      const size_t count = std::min(length - done, kScratchBytes / element);
      tensor.storage->read(offset + done * element, count * element, scratch);
      convert(scratch, tensor.dtype, out.at(run, 0) + done * size_of(out.dtype), out.dtype, count);
    }
  }
}

template <class Bits>
void transpose(Rows from, int64_t step, Rows to) {
  for (int row = 0; row < to.count; ++row) {
    for (int column = 0; column < to.width; ++column) to.row<Bits>(row)[column] = from.row<Bits>(column)[row * step];
  }
}

constexpr int64_t kMaxInterleaving = 4;  // Of a transposed matrix's rows. What lies between them is read too.

/// Reads a matrix whose columns lie `stride` apart and whose rows `step` apart, a few columns at a time.
void read_transposed(const SourceTensor& tensor, int64_t first, int64_t stride, int64_t step, Rows out) {
  constexpr int kColumns = 32;
  const auto length = static_cast<int>((out.count - 1) * step + 1);
  std::vector<std::byte> scratch(size_of(out.dtype) * std::min(kColumns, out.width) * length);
  for (int column = 0; column < out.width; column += kColumns) {
    const Rows block = dense_rows(scratch.data(), out.dtype, std::min(kColumns, out.width - column), length);
    read_runs(tensor, first + column * stride, stride, block);
    if (out.dtype == DType::Float32) {
      transpose<uint32_t>(block, step, out.columns(column, block.count));
    } else {
      transpose<uint16_t>(block, step, out.columns(column, block.count));
    }
  }
}

void read_tiles(const std::vector<Tile>& tiles, int output, int input, StoredRows out) {
  for (const Tile& tile : tiles) {
    const ViewLayout layout = layout_of(tile.view);
    const auto row_count = static_cast<int>(layout.groups * layout.group_size);
    const Range rows = overlap({output, output + out.count}, {tile.output, tile.output + row_count});
    const Range columns =
        overlap({input, input + out.width}, {tile.input, tile.input + static_cast<int>(layout.inputs)});
    if (rows.size() <= 0 || columns.size() <= 0) continue;
    tile.view.read(rows.begin - tile.output, columns.begin - tile.input,
                   out.rows(rows.begin - output, rows.size()).columns(columns.begin - input, columns.size()));
  }
}

constexpr int kBandValues = 256 << 10;

/// Reads unquantised values, with their update if they have one.
void read_updated(const TiledTensor& tensor, int output, int input, StoredRows out) {
  if (!tensor.update || out.empty()) return read_tiles(tensor.tiles, output, input, out);
  const int band_rows = std::min(ceil_div(kBandValues, out.width), out.count);
  std::vector<float> band(size_t{1} * band_rows * out.width);
  for (int first = 0; first < out.count; first += band_rows) {
    const Rows values = dense_rows(band.data(), DType::Float32, std::min(band_rows, out.count - first), out.width);
    read_tiles(tensor.tiles, output + first, input, values);
    tensor.update->add_to(output + first, input, values);
    for (int row = 0; row < values.count; ++row)
      convert(values.at(row, 0), DType::Float32, out.at(first + row, 0), out.dtype, out.width);
  }
}

/// Makes blocks or group scales, from the `first` of a row on, out of unquantised values.
void read_quantizing(const TiledTensor& tensor, const Quantizer& quantizer, int output, int first, StoredRows out) {
  const Range wanted{first, first + out.width};
  const Range inputs =
      quantizer.inputs_of(tensor.reads_as_scales ? quantizer.blocks_in(wanted) : quantizer.deciding(wanted));
  const int band_rows = std::min(ceil_div(kBandValues, inputs.size()), out.count);
  std::vector<float> band(size_t{1} * band_rows * inputs.size());
  for (int row = 0; row < out.count; row += band_rows) {
    const Rows values = dense_rows(band.data(), DType::Float32, std::min(band_rows, out.count - row), inputs.size());
    read_updated(tensor, output + row, inputs.begin, values);
    const StoredRows part = out.rows(row, values.count);
    tensor.reads_as_scales ? quantizer.measure(values, first, as_numbers(part))
                           : quantizer.quantize(values, first, part);
  }
}

/// The same out of a published matrix, of which the view must take whole rows.
void read_repacking(const TiledTensor& tensor, const Quantizer& quantizer, int output, int first, StoredRows out) {
  const PackedMatrix& packed = *tensor.packed();
  const SourceTensor& view = tensor.tiles.front().view;
  const ViewLayout layout = layout_of(view);
  for_each_even_part(layout, output, out, [&](int64_t element, StoredRows part) {
    element += static_cast<int64_t>(view.offset / sizeof(float));
    if (layout.input_stride != 1 || element % packed.inputs() != 0 || layout.output_stride % packed.inputs() != 0)
      fail(ErrorKind::State, "tensor ", view.name, " is quantised, and was read across its rows");
    const SteppedRows rows{static_cast<int>(element / packed.inputs()),
                           static_cast<int>(layout.output_stride / packed.inputs())};
    tensor.reads_as_scales ? packed.read_scales(quantizer, rows, first, as_numbers(part))
                           : packed.read_blocks(quantizer, rows, first, part);
  });
}

void read_quantized(const TiledTensor& tensor, const Quantizer& quantizer, int output, int first, StoredRows out) {
  if (out.empty()) return;
  if (tensor.format() != WeightFormat::Dense)
    return read_tiles(tensor.reads_as_scales ? tensor.saved_scales : tensor.tiles, output, first, out);
  (tensor.packed() != nullptr ? read_repacking : read_quantizing)(tensor, quantizer, output, first, out);
}

}  // namespace

void copy_rows(StoredRows from, StoredRows to) {
  const size_t bytes = size_of(from.dtype) * from.width;
  const ptrdiff_t from_stride = from.at(1, 0) - from.data;
  const ptrdiff_t to_stride = to.at(1, 0) - to.data;
  for (int row = 0; row < from.count; ++row)
    std::memcpy(to.data + row * to_stride, from.data + row * from_stride, bytes);
}

std::shared_ptr<Storage> open_file(const std::string& path) { return std::make_shared<File>(path); }

std::shared_ptr<Storage> borrow_memory(const void* data, size_t bytes) {
  const auto memory = std::make_shared<LentMemory>("memory", bytes);
  memory->lend(data);
  return memory;
}

std::shared_ptr<Storage> scale_bytes(std::shared_ptr<Storage> storage, size_t offset, size_t width,
                                     std::vector<float> scales) {
  return std::make_shared<ScaledBytes>(std::move(storage), offset, width, std::move(scales));
}

void LentMemory::read(size_t offset, size_t bytes, std::byte* to) const {
  if (data_ == nullptr) fail(ErrorKind::State, name_, " was read while its owner was not lending it");
  std::memcpy(to, data_ + offset, bytes);
}

std::pair<int, int> SourceTensor::checked_size() const {
  const ViewLayout layout = layout_of(*this);
  int outputs = 0;
  if (__builtin_mul_overflow(layout.groups, layout.group_size, &outputs) || layout.inputs > INT32_MAX) {
    fail(ErrorKind::Checkpoint, "tensor ", name, " in ", storage->name(), " is absurdly large; copy the file again");
  }
  if (layout.input_stride != 1 && layout.output_stride > kMaxInterleaving) {
    fail(ErrorKind::Checkpoint, "tensor ", name, " in ", storage->name(),
         " is contiguous along neither axis; make a contiguous copy");
  }
  __int128 last = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] < 1 || strides[axis] < 0) {
      fail(ErrorKind::Checkpoint, "tensor ", name, " in ", storage->name(),
           " has a negative size or stride; make a contiguous copy");
    }
    last += static_cast<__int128>(shape[axis] - 1) * strides[axis];
  }
  if (offset + (last + 1) * size_of(dtype) > storage->size()) {
    fail(ErrorKind::Checkpoint, "tensor ", name, " reaches past the end of ", storage->name(),
         "; the file is truncated, so copy or download it again");
  }
  return {outputs, static_cast<int>(layout.inputs)};
}

void SourceTensor::read(int output, int input, StoredRows out) const {
  const ViewLayout layout = layout_of(*this);
  const bool is_interleaved =
      layout.inputs == 1 && layout.output_stride > 1 && layout.output_stride <= kMaxInterleaving;
  for_each_even_part(layout, output, out, [&](int64_t first, StoredRows part) {
    first += input * layout.input_stride;
    if (layout.input_stride == 1 && (!is_interleaved || dtype.is_block())) {
      read_runs(*this, first, layout.output_stride, part);
    } else {
      read_transposed(*this, first, layout.input_stride, layout.output_stride, as_numbers(part));
    }
  });
}

const PackedMatrix* TiledTensor::packed() const {
  return tiles.size() == 1 ? dynamic_cast<const PackedMatrix*>(tiles.front().view.storage.get()) : nullptr;
}

void TiledTensor::check(int outputs, int inputs) const {
  if (tiles.empty()) fail(ErrorKind::Checkpoint, "a tensor of the checkpoint has no slices; save it again");
  if (update && (format() != WeightFormat::Dense || packed() != nullptr)) {
    fail(ErrorKind::Checkpoint, "tensor ", update->left.name, " cannot be merged into the quantised weights of ",
         tiles.front().view.storage->name(), "; use the unquantised base model, and quantize as it loads");
  }
  if (update) update->check(outputs, inputs);
  if (quantizer && format() != WeightFormat::Dense && inputs == quantizer->inputs) inputs = quantizer->blocks();
  const auto refuse = [&](const SourceTensor& view, const auto&... problem) {
    fail(ErrorKind::Checkpoint, "tensor ", view.name, " in ", view.storage->name(), problem...,
         " where the config needs ", outputs, " x ", inputs,
         "; use the config that belongs to these weights, and every shard once");
  };
  std::vector<std::pair<Range, Range>> covered;
  int64_t elements = 0;
  for (const Tile& tile : tiles) {
    const auto [rows, columns] = tile.view.checked_size();
    if (tile.output < 0 || tile.input < 0 || rows > outputs - tile.output || columns > inputs - tile.input) {
      refuse(tile.view, " holds ", rows, " x ", columns, " values from (", tile.output, ", ", tile.input, ") on");
    }
    const std::pair<Range, Range> place{{tile.output, tile.output + rows}, {tile.input, tile.input + columns}};
    for (const auto& [other_rows, other_columns] : covered) {
      if (overlap(place.first, other_rows).size() > 0 && overlap(place.second, other_columns).size() > 0) {
        refuse(tile.view, " overlaps another slice");
      }
    }
    covered.push_back(place);
    elements += int64_t{rows} * columns;
  }
  if (elements != int64_t{outputs} * inputs) refuse(tiles.back().view, " comes to ", elements, " values in all");
}

void TiledTensor::read(int output, int input, StoredRows out) const {
  if (!quantizer) return read_updated(*this, output, input, out);
  if (out.dtype.is_block() || reads_as_scales) return read_quantized(*this, *quantizer, output, input, out);
  if (packed() != nullptr) return read_tiles(tiles, output, input, out);
  if (out.dtype != DType::Float32 || out.width != quantizer->inputs)
    fail(ErrorKind::State, "tensor ", tiles.front().view.name, " is quantised, and was read as if it were not");
  std::vector<std::byte> bytes(size_t{kMaxBlockBytes} * out.count * quantizer->blocks());
  const StoredRows blocks = block_rows(bytes.data(), quantizer->format.codes, out.count, quantizer->blocks());
  read_quantized(*this, *quantizer, output, 0, blocks);
  std::vector<float> values(size_t{1} * out.count * quantizer->groups());
  const Rows scales = dense_rows(values.data(), DType::Float32, out.count, quantizer->groups());
  read_quantized(as_scales(), *quantizer, output, 0, scales);
  quantizer->dequantize(blocks, scales, as_numbers(out));
}

std::optional<StridedMatrix> TiledTensor::on_gpu(int gpu) const {
  if (tiles.size() != 1 || quantizer || update || format() != WeightFormat::Dense) return {};
  const SourceTensor& view = tiles.front().view;
  const std::byte* data = view.storage->address_on(gpu);
  if (data == nullptr) return {};
  const ViewLayout layout = layout_of(view);
  return StridedMatrix{.data = data + view.offset,
                       .dtype = view.dtype.number,
                       .group_size = static_cast<int>(layout.group_size),
                       .group_stride = layout.group_stride,
                       .row_stride = layout.output_stride,
                       .column_stride = layout.input_stride};
}

TiledTensor TiledTensor::as_scales() const {
  TiledTensor scales = *this;
  scales.reads_as_scales = true;
  return scales;
}

}  // namespace shardwise
