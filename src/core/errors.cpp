#include "core/errors.hpp"

#include <iomanip>

namespace shardwise {

std::string format_bytes(size_t bytes) {
  if (bytes < 1000) return str_cat(bytes, " bytes");
  auto value = static_cast<double>(bytes) / 1000;
  for (const char* unit : {" kB", " MB", " GB"}) {
    if (value < 1000) return str_cat(std::fixed, std::setprecision(1), value, unit);
    value /= 1000;
  }
  return str_cat(std::fixed, std::setprecision(1), value, " TB");
}

}  // namespace shardwise
