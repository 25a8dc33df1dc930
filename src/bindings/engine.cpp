// The engine.

#include "runtime/engine.hpp"

#include "bindings/bindings.hpp"
#include "bindings/gil.hpp"
#include "bindings/ticket.hpp"
#include "runtime/preflight.hpp"

namespace shardwise::bindings {
namespace {

using namespace nb::literals;

void bind_options(nb::module_& module) {
  nb::class_<HandOver>(module, "HandOver")
      .def(nb::init<std::map<std::string, size_t>, std::string>(), "released"_a, "fingerprint"_a);
  nb::class_<Neighbour>(module, "Neighbour").def(nb::init<size_t, size_t>(), "bytes"_a, "coming"_a);
  nb::class_<ForcedOffload>(module, "ForcedOffload").def(nb::init<size_t, size_t>(), "weight_bytes"_a, "band_bytes"_a);
  nb::class_<EngineOptions>(module, "EngineOptions")
      .def(nb::init<>())
      .def_rw("devices", &EngineOptions::devices)
      .def_rw("cache_format", &EngineOptions::cache_format)
      .def_rw("kv_cache_bytes", &EngineOptions::kv_cache_bytes, nb::arg().none())
      .def_rw("prefix_cache", &EngineOptions::prefix_cache)
      .def_rw("speculation", &EngineOptions::speculation)
      .def_rw("led", &EngineOptions::led)
      .def_rw("max_batched_tokens", &EngineOptions::max_batched_tokens)
      .def_rw("min_tokens", &EngineOptions::min_tokens)
      .def_rw("freed_after_loading", &EngineOptions::freed_after_loading)
      .def_rw("neighbour", &EngineOptions::neighbour)
      .def_rw("forced_offload", &EngineOptions::forced_offload, nb::arg().none())
      .def_rw("hand_over", &EngineOptions::hand_over, nb::arg().none());
}

void construct(Engine* self, const ModelSpec& spec, const SourceTensors& sources, const EngineOptions& options,
               const std::optional<Observer>& observer) {
  WithoutGil released;
  const auto tell = [&](const ReadingNotice& notice) {
    if (observer) released.with_gil([&] { (*observer)(notice.tensors, notice.done_bytes, notice.total_bytes); });
  };
  new (self) Engine(spec, sources, options, tell, [&] { released.check_signals(); });
}

/// Calls a method of the engine that waits, so that other threads run and Ctrl-C works meanwhile.
template <class Method, class... Arguments>
auto waiting(Engine& engine, Method method, Arguments&&... arguments) {
  WithoutGil released;
  return (engine.*method)(std::forward<Arguments>(arguments)..., [&] { released.check_signals(); });
}

auto look_up(Engine& engine, std::vector<int32_t> ids) {
  std::vector<float> rows = waiting(engine, &Engine::look_up, std::move(ids));
  return nb::ndarray<nb::numpy, float, nb::ndim<1>>(rows.data(), {rows.size()}).cast(nb::rv_policy::copy);
}

std::vector<nb::bytes> exchange(Engine& engine, const std::string& topic, const nb::bytes& message) {
  std::vector<nb::bytes> all;
  for (const std::string& text : waiting(engine, &Engine::exchange, topic, to_string(message))) {
    all.emplace_back(text.data(), text.size());
  }
  return all;
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_options(module);
  nb::class_<TransportInfo>(module, "TransportInfo")
      .def_ro("name", &TransportInfo::name)
      .def_ro("through_host_memory", &TransportInfo::through_host_memory)
      .def_ro("waits_outside_kernels", &TransportInfo::waits_outside_kernels);
  nb::class_<Placement>(module, "Placement")
      .def_ro("ranks", &Placement::ranks)
      .def_ro("stages", &Placement::stages)
      .def_ro("cache_format", &Placement::cache_format)
      .def_ro("descriptions", &Placement::descriptions)
      .def_ro("weights", &Placement::weights)
      .def_ro("transport", &Placement::transport);
  nb::class_<SchedulerStats>(module, "SchedulerStats")
      .def_ro("running", &SchedulerStats::running)
      .def_ro("waiting", &SchedulerStats::waiting)
      .def_ro("pages_in_use", &SchedulerStats::pages_in_use)
      .def_ro("pages_cached", &SchedulerStats::pages_cached)
      .def_ro("page_capacity", &SchedulerStats::page_capacity)
      .def_ro("token_capacity", &SchedulerStats::token_capacity)
      .def_ro("steps", &SchedulerStats::steps)
      .def_ro("preemptions", &SchedulerStats::preemptions)
      .def_ro("prefix_hit_tokens", &SchedulerStats::prefix_hit_tokens)
      .def_ro("drafted_tokens", &SchedulerStats::drafted_tokens)
      .def_ro("accepted_tokens", &SchedulerStats::accepted_tokens);

  module.def("setup_of", &setup_of);
  module.def("require_fit",
             [](const ModelSpec& spec, const EngineOptions& options) { aside([&] { require_fit(spec, options); }); });
  nb::class_<Engine>(module, "Engine")
      .def("__init__", &construct, "spec"_a, "sources"_a, "options"_a, "observer"_a = nb::none())
      .def("submit",
           [](Engine& engine, std::vector<RequestSpec> specs) {
             nb::list tickets;
             for (auto& request : engine.submit(std::move(specs))) tickets.append(Ticket(std::move(request)));
             return nb::typed<nb::list, Ticket>(std::move(tickets));
           })
      .def("follow", [](Engine& engine) { waiting(engine, &Engine::follow); })
      .def("look_up", &look_up)
      .def("exchange", &exchange)
      .def("save",
           [](Engine& engine, const std::filesystem::path& folder, const std::map<std::string, nb::bytes>& companions) {
             waiting(engine, &Engine::save, save_request(folder, companions));
           })
      .def("update_weights",
           [](Engine& engine, const SourceTensors& sources) { waiting(engine, &Engine::update_weights, sources); })
      .def("sleep", [](Engine& engine, bool keeps_weights) { waiting(engine, &Engine::sleep, keeps_weights); })
      .def("wake", [](Engine& engine) { waiting(engine, &Engine::wake); })
      .def("memory", &Engine::memory)
      .def("placement", &Engine::placement)
      .def("stats", &Engine::stats)
      .def("close", &Engine::close, nb::call_guard<WithoutGil>());
}

}  // namespace shardwise::bindings
