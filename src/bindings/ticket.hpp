#pragma once

#include <memory>
#include <utility>

#include "runtime/request.hpp"

namespace shardwise::bindings {

/// Python's hold on a request. Dropping it cancels the request, so an abandoned stream stops costing time.
class Ticket {
 public:
  explicit Ticket(std::shared_ptr<Request> request) : request_(std::move(request)) {}
  Ticket(Ticket&&) = default;
  Ticket(const Ticket&) = delete;
  Ticket& operator=(const Ticket&) = delete;
  ~Ticket() {
    if (request_) request_->cancel();
  }

  Request& request() const { return *request_; }

 private:
  std::shared_ptr<Request> request_;
};

}  // namespace shardwise::bindings
