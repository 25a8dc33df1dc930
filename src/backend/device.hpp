#pragma once

#include <memory>
#include <string>

#include "backend/backend.hpp"
#include "backend/collective.hpp"
#include "backend/stage_link.hpp"

namespace shardwise {

/// A device, as one rank finds it. Ranks with the same id share it.
struct FreeMemory {
  std::string name;
  std::string id;
  size_t free = 0;
  size_t released = 0;  // What the caller frees there during loading. The ranks' figures add up.
};

/// What a rank runs on.
struct RankDevice {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Collective> collective;
  std::unique_ptr<StageLink> stage_link;  // Null without a pipeline.

  void abort() const noexcept {
    collective->abort();
    if (stage_link) stage_link->abort();
  }
};

}  // namespace shardwise
