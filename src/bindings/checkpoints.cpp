// Tensors in files and in memory, and our pre-sharded folders.

#include <bit>

#include "bindings/bindings.hpp"
#include "bindings/gil.hpp"
#include "core/errors.hpp"
#include "load/canonical.hpp"
#include "load/packed_matrix.hpp"
#include "runtime/gpu_storage.hpp"

namespace shardwise::bindings {
namespace {

using namespace nb::literals;
using HostArray = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;

void read_rows(const TiledTensor& tensor, int outputs, int first,
               const nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>& out) {
  const WithoutGil released;
  const Rows rows =
      dense_rows(out.data(), DType::Float32, static_cast<int>(out.shape(0)), static_cast<int>(out.shape(1)));
  tensor.check(outputs, rows.width);
  tensor.read(first, 0, rows);
}

void bind_sources(nb::module_& module) {
  nb::class_<Storage>(module, "Storage")
      .def("read",
           [](const Storage& storage, size_t offset, size_t bytes) {
             if (offset > storage.size() || bytes > storage.size() - offset)
               fail(ErrorKind::Checkpoint, storage.name(), " is truncated; copy it again");
             return nb::bytes(storage.read_text(offset, bytes).data(), bytes);
           })
      .def("scale_bytes", &scale_bytes, "offset"_a, "width"_a, "scales"_a)
      .def_static(
          "open_file", [](const std::filesystem::path& path) { return open_file(path); }, "path"_a)
      .def_static(
          "borrow", [](const HostArray& array) { return borrow_memory(array.data(), array.nbytes()); },
          "array"_a.noconvert(), nb::keep_alive<0, 1>())
      .def_static(
          "borrow_from_gpu",
          [](nb::handle, std::string name, int gpu, uintptr_t address, size_t bytes) -> std::shared_ptr<Storage> {
            return std::make_shared<GpuStorage>(std::move(name), gpu, std::bit_cast<const std::byte*>(address), bytes);
          },
          "owner"_a, "name"_a, "gpu"_a, "address"_a, "bytes"_a, nb::keep_alive<0, 1>());
  nb::class_<LentMemory, Storage>(module, "LentMemory")
      .def(nb::init<std::string, size_t>())
      .def(
          "lend",
          [](LentMemory& memory, const HostArray& array) {
            if (array.nbytes() != memory.size()) fail(ErrorKind::State, memory.name(), " changed size during loading");
            memory.lend(array.data());
          },
          "array"_a.noconvert())
      .def("take_back", [](LentMemory& memory) { memory.lend(nullptr); });
  nb::class_<SourceTensor>(module, "SourceTensor")
      .def(nb::init<std::string, std::shared_ptr<Storage>, DType, size_t, std::vector<int64_t>, std::vector<int64_t>>(),
           "name"_a, "storage"_a, "dtype"_a, "offset"_a, "shape"_a, "strides"_a)
      .def_static(
          "of_blocks",
          [](std::string name, std::shared_ptr<Storage> storage, WeightFormat format, size_t offset,
             std::vector<int64_t> shape, std::vector<int64_t> strides) {
            return SourceTensor{std::move(name), std::move(storage), {DType::Float32, format},
                                offset,          std::move(shape),   std::move(strides)};
          },
          "name"_a, "storage"_a, "format"_a, "offset"_a, "shape"_a, "strides"_a);
  nb::class_<Tile>(module, "Tile").def(nb::init<SourceTensor, int, int>(), "view"_a, "output"_a = 0, "input"_a = 0);
  nb::class_<TiledTensor>(module, "TiledTensor")
      .def(nb::init<std::vector<Tile>>(), "tiles"_a)
      .def_prop_ro("dtype",
                   [](const TiledTensor& tensor) {
                     const StoredType type = tensor.tiles.at(0).view.dtype;
                     return type.is_block() || tensor.packed() != nullptr ? std::nullopt : std::optional(type.number);
                   })
      .def(
          "updated",
          [](TiledTensor tensor, SourceTensor left, SourceTensor right, float scale) {
            tensor.update = {.left = std::move(left), .right = std::move(right), .scale = scale};
            return tensor;
          },
          "left"_a, "right"_a, "scale"_a)
      .def("read_rows", &read_rows, "outputs"_a, "first"_a, "out"_a.noconvert());
  module.def("prepare_sources", [](const ModelSpec& spec, SourceTensors sources) {
    return prepare_sources(spec, std::move(sources), [](const ReadingNotice&) {});
  });
}

void bind_packed_matrices(nb::module_& module) {
  nb::enum_<Packing>(module, "Packing")
      .value("BYTES", Packing::Bytes)
      .value("WORDS", Packing::Words)
      .value("GPTQ", Packing::Gptq)
      .value("AWQ", Packing::Awq);
  nb::enum_<ScaleType>(module, "ScaleType")
      .value("F32", ScaleType::Float32)
      .value("F16", ScaleType::Float16)
      .value("BF16", ScaleType::BFloat16)
      .value("E4M3", ScaleType::E4M3)
      .value("E8M0", ScaleType::E8M0);
  nb::class_<Grid>(module, "Grid")
      .def(nb::init<std::string, std::shared_ptr<Storage>, size_t, int, int, int, bool>(), "name"_a, "storage"_a,
           "offset"_a, "unit"_a, "rows"_a, "columns"_a, "transposed"_a);
  nb::class_<PackedLayout>(module, "PackedLayout")
      .def(nb::init<WeightFormat, int, int, Packing, Grid, Grid, std::optional<Grid>, ScaleType, int, int, bool,
                    float>(),
           "format"_a, "outputs"_a, "inputs"_a, "packing"_a, "codes"_a, "scales"_a, "zeros"_a.none(), "scale_type"_a,
           "scale_outputs"_a, "scale_inputs"_a, "symmetric"_a, "factor"_a)
      .def("open", [](PackedLayout layout) -> std::shared_ptr<Storage> {
        return std::make_shared<PackedMatrix>(std::move(layout));
      });
}

}  // namespace

void bind_checkpoints(nb::module_& module) {
  bind_sources(module);
  bind_packed_matrices(module);
  module.attr("MANIFEST_NAME") = kManifestName;
  module.attr("ADAPTER_CONFIG_NAME") = kAdapterConfigName;
  module.attr("TEMPLATES_FOLDER") = kTemplatesFolder;
  nb::class_<ShardedFolder>(module, "ShardedFolder")
      .def(nb::init<const std::filesystem::path&>(), nb::call_guard<WithoutGil>())
      .def_prop_ro("spec", [](const ShardedFolder& folder) { return folder.manifest.spec; })
      .def_ro("tensors", &ShardedFolder::tensors, nb::rv_policy::copy);
  module.def("saved_spec",
             [](const std::filesystem::path& folder) { return Manifest::read(folder / kManifestName).spec; });
  module.def("companions_folder", [](const std::filesystem::path& folder) {
    return companions_folder(folder, Manifest::read(folder / kManifestName));
  });
  module.def("check_saving",
             [](const std::filesystem::path& folder, const std::map<std::string, nb::bytes>& companions) {
               const FolderUpdate abandoned(folder, save_request(folder, companions).companions, random_id());
             });
  module.def(
      "save_tensors",
      [](const std::filesystem::path& folder, const std::map<std::string, nb::bytes>& companions, const ModelSpec& spec,
         DType dtype, int ranks, const SourceTensors& sources, const Observer& observer, int stages) {
        const SaveRequest request = save_request(folder, companions);
        WithoutGil released;
        save_tensors(request, spec, dtype, ShardPlan(spec, ranks, Cuts::Even, stages), sources,
                     [&](const ReadingNotice& notice) {
                       released.with_gil([&] { observer(notice.tensors, notice.done_bytes, notice.total_bytes); });
                     });
      },
      "folder"_a, "companions"_a, "spec"_a, "dtype"_a, "tp"_a, "sources"_a, "observer"_a, "pp"_a = 1);
}

}  // namespace shardwise::bindings
