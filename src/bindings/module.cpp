// shardwise._core. The bindings convert, release the GIL and translate errors, and do nothing else.

#include <array>

#include "bindings/bindings.hpp"
#include "core/errors.hpp"

namespace shardwise::bindings {
namespace {

void translate(const std::exception_ptr& exception, void*) {
  static constexpr std::array kClasses{"ConfigError",    "CheckpointError",  "InputError", "OutOfMemoryError",
                                       "DeviceError",    "RankTimeoutError", "StateError", "SaveError",
                                       "NonFiniteError", "StateError"};
  const auto raise = [](ErrorKind kind, const char* message) {
    const nb::object type = nb::module_::import_("shardwise.errors").attr(kClasses.at(static_cast<size_t>(kind)));
    PyErr_Format(type.ptr(), "%s", message);  // Unlike PyErr_SetString, it tolerates a path that is not UTF-8.
  };
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    raise(error.kind(), error.what());
  } catch (const std::bad_alloc&) {
    raise(ErrorKind::OutOfMemory, "the host is out of memory; free some, or send less at once");
  }
}

}  // namespace

}  // namespace shardwise::bindings

NB_MODULE(_core, module) {
  using namespace shardwise::bindings;
  nb::set_leak_warnings(false);  // A model that is still open at exit is no fault.
  nb::register_exception_translator(translate);
  bind_model(module);
  bind_requests(module);
  bind_checkpoints(module);
  bind_devices(module);
  bind_engine(module);
  bind_collectives(module);
}
