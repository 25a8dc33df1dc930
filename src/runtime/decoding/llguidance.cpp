#include "runtime/decoding/llguidance.hpp"

#include <dlfcn.h>

#include "core/errors.hpp"

namespace shardwise::llguidance {

Library::Library(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_LAZY);
  const auto find = [&]<class Function>(Function*& function, const char* name) {
    function = library != nullptr ? reinterpret_cast<Function*>(dlsym(library, name)) : nullptr;
    if (function == nullptr)
      fail(ErrorKind::Config, path, " does not provide ", name, "; install llguidance 1.9 from its wheel");
  };
  find(new_tokenizer, "llg_new_tokenizer_v2");
  find(free_tokenizer, "llg_free_tokenizer");
  find(set_defaults, "llg_constraint_init_set_defaults");
  find(new_matcher, "llg_new_matcher");
  find(clone_matcher, "llg_clone_matcher");
  find(free_matcher, "llg_free_matcher");
  find(get_error, "llg_matcher_get_error");
  find(consume_tokens, "llg_matcher_consume_tokens");
  find(rollback, "llg_matcher_rollback");
  find(compute_mask, "llg_matcher_compute_mask");
  find(get_mask, "llg_matcher_get_mask");
}

}  // namespace shardwise::llguidance
