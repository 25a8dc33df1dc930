// The links between GPUs, and the benchmark of the exchanges between ranks.

#include "bindings/bindings.hpp"
#include "bindings/gil.hpp"
#include "cuda/open.hpp"
#include "runtime/collective_bench.hpp"
#include "runtime/devices.hpp"

namespace shardwise::bindings {
namespace {

using namespace nb::literals;

/// The spec gives only the widths of the rows.
void open_bench(CollectiveBench* self, const ModelSpec& spec, const DeviceOptions& options) {
  const WithoutGil released;
  const ShardPlan plan(spec, options.stage_ranks(), options.cuts(), options.stages);
  new (self) CollectiveBench(plan.collectives(), open_devices(spec, plan, options), options.process_group, spec.hidden);
}

}  // namespace

void bind_collectives(nb::module_& module) {
  nb::enum_<cuda::LinkKind>(module, "LinkKind")
      .value("SAME_CARD", cuda::LinkKind::SameCard)
      .value("NVLINK", cuda::LinkKind::NvLink)
      .value("PCIE_PEER", cuda::LinkKind::PciePeer)
      .value("HOST_MEMORY", cuda::LinkKind::HostMemory);
  module.def("link_between", &cuda::link_between, nb::call_guard<WithoutGil>());

  nb::enum_<Exchange>(module, "Exchange")
      .value("all_reduce", Exchange::AllReduce)
      .value("gather", Exchange::Gather)
      .value("gather_logits", Exchange::GatherLogits)
      .value("broadcast", Exchange::Broadcast)
      .value("shift", Exchange::Shift);
  nb::class_<ExchangeResult>(module, "ExchangeResult")
      .def_ro("bytes", &ExchangeResult::bytes)
      .def_ro("seconds", &ExchangeResult::seconds)
      .def_ro("checked", &ExchangeResult::checked)
      .def_ro("wrong", &ExchangeResult::wrong);
  nb::class_<CollectiveBench>(module, "CollectiveBench")
      .def("__init__", &open_bench, "spec"_a, "options"_a)
      .def("transport", &CollectiveBench::transport)
      .def(
          "measure",
          [](CollectiveBench& bench, Exchange exchange, int rows, double seconds) {
            return bench.measure(exchange, rows, Seconds(seconds));
          },
          "exchange"_a, "rows"_a, "seconds"_a, nb::call_guard<WithoutGil>());
}

}  // namespace shardwise::bindings
