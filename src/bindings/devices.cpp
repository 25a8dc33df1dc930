// Devices, process groups, and what a model would take of them.

#include "runtime/devices.hpp"

#include <nanobind/stl/tuple.h>

#include <cstring>

#include "bindings/bindings.hpp"
#include "bindings/gil.hpp"
#include "core/errors.hpp"
#include "core/host.hpp"
#include "cpu/ceilings.hpp"
#include "cpu/kernels.hpp"
#include "cuda/open.hpp"
#include "runtime/misfit.hpp"

namespace shardwise::bindings {
namespace {

using namespace nb::literals;

void join_process_group(DeviceOptions& options, int rank, int size, const nb::bytes& address) {
  SharedBlock::Handle handle;
  if (address.size() != sizeof(handle))
    fail(ErrorKind::Config, "rank 0 runs another release of shardwise; use one on all");
  std::memcpy(static_cast<void*>(&handle), address.data(), sizeof(handle));
  options.process_group = std::make_shared<ProcessGroup>(rank, size, options.timeout, handle);
}

nb::object as_memory(std::span<std::byte> bytes) {
  if (bytes.empty()) return nb::none();
  return nb::steal(PyMemoryView_FromMemory(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes), PyBUF_WRITE));
}

void bind_relay(nb::module_& module) {
  using Told = std::tuple<ErrorKind, nb::bytes, uint64_t>;  // A Relay::Failure.
  nb::enum_<ErrorKind>(module, "FailureKind", nb::is_arithmetic())
      .value("TIMEOUT", ErrorKind::Timeout)
      .value("LOST", ErrorKind::State)
      .value("CLOSED", ErrorKind::Closed);
  nb::class_<Relay>(module, "Relay")
      .def("next_round", &Relay::next_round, nb::call_guard<WithoutGil>())
      .def("outgoing", [](Relay& relay, int to) { return as_memory(relay.outgoing(to)); })
      .def("incoming", [](Relay& relay, int from) { return as_memory(relay.incoming(from)); })
      .def("awaits", &Relay::awaits)
      .def("deliver", &Relay::deliver)
      .def("leave", [](Relay& relay) { relay.leave(closed_error(relay.rank())); })
      .def("wait_until_left", &Relay::wait_until_left, nb::call_guard<WithoutGil>())
      .def("report", [](Relay& relay, ErrorKind kind, const std::string& reason,
                        uint64_t rounds) { relay.report({kind, reason, rounds}); })
      .def("wait_for_failure", [](const Relay& relay, double seconds) -> std::optional<Told> {
        const auto found = [&] {
          const WithoutGil released;
          return relay.wait_for_failure(Seconds(seconds));
        }();
        if (!found) return std::nullopt;
        return Told{found->kind, nb::bytes(found->reason.data(), found->reason.size()), found->rounds};
      });
}

void bind_device_options(nb::module_& module) {
  nb::class_<DeviceOptions>(module, "DeviceOptions")
      .def_rw("names", &DeviceOptions::names)
      .def_rw("stages", &DeviceOptions::stages)
      .def_rw("dtype", &DeviceOptions::dtype)
      .def_rw("reproducible", &DeviceOptions::reproducible)
      .def_rw("even_cuts", &DeviceOptions::even_cuts)
      .def_rw("offload", &DeviceOptions::offload)
      .def_rw("memory", &DeviceOptions::memory, nb::arg().none())
      .def_rw("threads", &DeviceOptions::threads)
      .def_rw("library_folders", &DeviceOptions::library_folders)
      .def_prop_rw(
          "timeout", [](const DeviceOptions& options) { return options.timeout.count(); },
          [](DeviceOptions& options, double seconds) { options.timeout = Seconds(seconds); })
      .def_prop_ro("ranks", &DeviceOptions::ranks)
      .def_prop_ro("stage_ranks", &DeviceOptions::stage_ranks)
      .def_prop_ro("first_rank", [](const DeviceOptions& options) { return options.process_group->rank(); })
      .def_prop_ro("on_gpu", &DeviceOptions::on_gpu)
      .def_prop_ro("threads_per_rank", &DeviceOptions::threads_per_rank)
      .def("validate", &DeviceOptions::validate)
      .def("create_process_group",
           [](DeviceOptions& options, int size) {
             options.process_group = std::make_shared<ProcessGroup>(size, options.timeout);
             return nb::bytes(&options.process_group->address(), sizeof(SharedBlock::Handle));
           })
      .def("join_process_group", &join_process_group)
      .def("span_hosts",
           [](DeviceOptions& options, int rank, const std::vector<int>& hosts) {
             auto relay = std::make_shared<Relay>(rank, static_cast<int>(hosts.size()), options.timeout);
             options.process_group = std::make_shared<ProcessGroup>(relay, hosts);
             return relay;
           })
      .def_prop_ro(
          "ranks_here",
          [](const DeviceOptions& options) { return options.process_group->ranks_here(options.process_group->size()); })
      .def("leave_process_group",
           [](DeviceOptions& options, const std::string& event) { options.process_group->abort(event); });
}

void bind_planning(nb::module_& module) {
  nb::class_<MemoryUse>(module, "MemoryUse")
      .def_ro("weights", &MemoryUse::weights)
      .def_ro("host_weights", &MemoryUse::host_weights)
      .def_ro("kv_cache", &MemoryUse::kv_cache)
      .def_ro("workspace", &MemoryUse::workspace);
  nb::class_<Setup>(module, "Setup")
      .def(nb::init<int, DType, bool, int, int, int>(), "ranks"_a, "dtype"_a, "on_gpu"_a, "threads"_a, "batch"_a = 1,
           "length"_a = 1)
      .def_rw("cuts", &Setup::cuts)
      .def_rw("cache_format", &Setup::cache_format)
      .def_rw("speculation", &Setup::speculation)
      .def("for_one_token",
           [](Setup setup) {
             setup.batch = setup.length = 1;
             return setup;
           })
      .def_rw("offload", &Setup::offload)
      .def_rw("stages", &Setup::stages);
  nb::enum_<WeightRole>(module, "WeightRole")
      .value("token_tables", WeightRole::TokenTable)
      .value("routed_experts", WeightRole::RoutedExperts)
      .value("mlps", WeightRole::Mlp)
      .value("other_products", WeightRole::Product)
      .value("drafter", WeightRole::Drafter)
      .value("resident", WeightRole::Resident);
  nb::class_<PlacedWeights>(module, "PlacedWeights")
      .def_ro("role", &PlacedWeights::role)
      .def_ro("on_device", &PlacedWeights::on_device)
      .def_ro("on_host", &PlacedWeights::on_host)
      .def_ro("read_on_device", &PlacedWeights::read_on_device)
      .def_ro("read_on_host", &PlacedWeights::read_on_host);
  nb::class_<RankPlan>(module, "RankPlan")
      .def_ro("use", &RankPlan::use)
      .def_ro("weights", &RankPlan::weights)
      .def_ro("step_tokens", &RankPlan::step_tokens)
      .def_ro("cache_room", &RankPlan::cache_room);
  nb::class_<FreeMemory>(module, "FreeMemory")
      .def(nb::init<std::string, std::string, size_t>(), "name"_a, "id"_a, "free"_a)
      .def_ro("name", &FreeMemory::name)
      .def_ro("free", &FreeMemory::free);
  module.def("free_memory_of", [](const std::string& name) { return aside([&] { return free_memory_of(name); }); });
  module.def("estimate_memory", &estimate_memory, nb::call_guard<WithoutGil>());
  module.def("plan_ranks", &plan_ranks, nb::call_guard<WithoutGil>());
  module.def("explain_misfit", &explain_misfit, nb::call_guard<WithoutGil>());
  module.def("explain_host_misfit", [](const std::vector<RankPlan>& ranks) { return explain_host_misfit(ranks); });
  module.def("usable_memory", &usable_memory, "cap"_a, "on_gpu"_a);
  module.def("format_bytes", &format_bytes);
}

}  // namespace

void bind_devices(nb::module_& module) {
  nb::enum_<CacheFormat>(module, "CacheFormat").value("dense", CacheFormat::Dense).value("fp8", CacheFormat::Fp8);
  bind_relay(module);
  bind_device_options(module);
  bind_planning(module);
  nb::class_<cuda::GpuCensus>(module, "GpuCensus")
      .def_ro("count", &cuda::GpuCensus::count)
      .def_ro("problem", &cuda::GpuCensus::problem);
  nb::class_<cuda::GpuFacts>(module, "GpuFacts")
      .def_ro("name", &cuda::GpuFacts::name)
      .def_ro("memory", &cuda::GpuFacts::memory)
      .def_ro("capability", &cuda::GpuFacts::capability)
      .def_ro("dtypes", &cuda::GpuFacts::dtypes)
      .def_ro("problem", &cuda::GpuFacts::problem);
  module.def("count_gpus", &cuda::count_gpus, nb::call_guard<WithoutGil>());
  module.def("describe_gpu", [](int ordinal) { return aside([&] { return cuda::describe_gpu(ordinal); }); });
  module.def("measure_gpu_read_rate",
             [](const DeviceOptions& options) { return aside([&] { return measure_gpu_read_rate(options); }); });
  module.def("measure_bus_rate",
             [](const DeviceOptions& options) { return aside([&] { return measure_bus_rate(options); }); });
  nb::class_<cpu::ReadGauge>(module, "ReadGauge")
      .def(nb::init<int>(), nb::call_guard<WithoutGil>())
      .def("measure", &cpu::ReadGauge::measure, nb::call_guard<WithoutGil>());
  module.def("measure_arithmetic_rate", &cpu::measure_arithmetic_rate, nb::call_guard<WithoutGil>());
  module.def("describe_cuda_build", &cuda::describe_build);
  module.def("host_cores", [] { return Host().cores(); });
  module.def("cpu_kernel_sets", [] {
    std::vector<std::string> names;
    for (const cpu::Kernels* kernels : cpu::supported_kernels()) names.emplace_back(kernels->name);
    return names;
  });
}

}  // namespace shardwise::bindings
