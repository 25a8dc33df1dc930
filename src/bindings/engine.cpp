// The engine and its devices.

#include "runtime/engine.hpp"

#include "bindings/bindings.hpp"
#include "bindings/gil.hpp"
#include "bindings/ticket.hpp"
#include "cpu/kernels.hpp"

namespace shardwise::bindings {
namespace {

void bind_options(nb::module_& module) {
  nb::class_<DeviceOptions>(module, "DeviceOptions")
      .def_rw("names", &DeviceOptions::names)
      .def_rw("dtype", &DeviceOptions::dtype)
      .def_rw("threads", &DeviceOptions::threads)
      .def_rw("library_folders", &DeviceOptions::library_folders)
      .def_prop_rw(
          "timeout", [](const DeviceOptions& options) { return options.timeout.count(); },
          [](DeviceOptions& options, double seconds) { options.timeout = Seconds(seconds); });
  nb::enum_<Cuts>(module, "Cuts").value("EVEN", Cuts::Even).value("ON_LEAVES", Cuts::OnLeaves);
  nb::class_<EngineOptions>(module, "EngineOptions")
      .def(nb::init<>())
      .def_rw("devices", &EngineOptions::devices)
      .def_rw("cuts", &EngineOptions::cuts)
      .def_rw("kv_cache_bytes", &EngineOptions::kv_cache_bytes, nb::arg().none())
      .def_rw("step_rows", &EngineOptions::step_rows);
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_options(module);
  nb::class_<MemoryUse>(module, "MemoryUse")
      .def_ro("weights", &MemoryUse::weights)
      .def_ro("kv_cache", &MemoryUse::kv_cache)
      .def_ro("workspace", &MemoryUse::workspace);
  nb::class_<Placement>(module, "Placement")
      .def_ro("descriptions", &Placement::descriptions)
      .def_ro("transport", &Placement::transport);
  nb::class_<GpuCensus>(module, "GpuCensus").def_ro("count", &GpuCensus::count).def_ro("problem", &GpuCensus::problem);

  nb::class_<Engine>(module, "Engine")
      .def("__init__",
           [](Engine* self, const ModelSpec& spec, const SourceTensors& sources, const EngineOptions& options) {
             WithoutGil released;
             new (self) Engine(spec, sources, options, [&] { released.check_signals(); });
           })
      .def("submit",
           [](Engine& engine, std::vector<RequestSpec> specs) {
             nb::list tickets;
             for (auto& request : engine.submit(std::move(specs))) tickets.append(Ticket(std::move(request)));
             return nb::typed<nb::list, Ticket>(std::move(tickets));
           })
      .def("memory", &Engine::memory)
      .def("placement", &Engine::placement)
      .def("close", &Engine::close, nb::call_guard<WithoutGil>());

  module.def("count_gpus", &count_gpus, nb::call_guard<WithoutGil>());
  module.def("measure_read_rate", &measure_read_rate, nb::call_guard<WithoutGil>());
  module.def("cpu_kernel_sets", [] {
    std::vector<std::string> names;
    for (const cpu::Kernels* kernels : cpu::supported_kernels()) names.emplace_back(kernels->name);
    return names;
  });
}

}  // namespace shardwise::bindings
