#pragma once

// Values as bytes, between processes of one build.

#include <map>
#include <memory>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace shardwise {

class WireWriter {
 public:
  template <class... Values>
  void operator()(const Values&... values) {
    (put(values), ...);
  }

  std::string text;

 private:
  template <class T>
  void put(const T& value) {
    if constexpr (std::is_same_v<T, std::vector<float>>) {
      put(value.size());
      text.append(reinterpret_cast<const char*>(value.data()), sizeof(float) * value.size());
    } else if constexpr (std::ranges::range<T>) {
      put(value.size());
      for (const auto& element : value) put(element);
    } else if constexpr (requires { T::visit_fields(value, *this); }) {
      T::visit_fields(value, *this);
    } else {
      static_assert(std::is_trivially_copyable_v<T>);
      text.append(reinterpret_cast<const char*>(&value), sizeof(value));
    }
  }

  template <class A, class B>
  void put(const std::pair<A, B>& pair) {
    (*this)(pair.first, pair.second);
  }

  template <class T>
  void put(const std::optional<T>& value) {
    (*this)(value.has_value(), value.value_or(T{}));
  }

  template <class T>
  void put(const std::shared_ptr<const T>& value) {
    put(value != nullptr);
    if (value) put(*value);
  }
};

class WireReader {
 public:
  explicit WireReader(std::string_view text) : text_(text) {}

  template <class... Values>
  void operator()(Values&... values) {
    (take(values), ...);
  }

  template <class T>
  T next() {
    T value{};
    take(value);
    return value;
  }

 private:
  template <class T>
  void take(T& value) {
    if constexpr (std::is_same_v<T, std::vector<float>>) {
      value.resize(next<size_t>());
      text_.remove_prefix(text_.copy(reinterpret_cast<char*>(value.data()), sizeof(float) * value.size()));
    } else if constexpr (std::ranges::range<T>) {
      value.resize(next<size_t>());
      for (auto& element : value) take(element);
    } else if constexpr (requires { T::visit_fields(value, *this); }) {
      T::visit_fields(value, *this);
    } else {
      text_.remove_prefix(text_.copy(reinterpret_cast<char*>(&value), sizeof(value)));
    }
  }

  template <class Key, class Value>
  void take(std::map<Key, Value>& map) {
    for (auto left = next<size_t>(); left > 0; --left) take(map[next<Key>()]);
  }

  template <class T>
  void take(std::optional<T>& value) {
    const bool present = next<bool>();
    take(value.emplace());
    if (!present) value.reset();
  }

  template <class T>
  void take(std::shared_ptr<const T>& value) {
    value = next<bool>() ? std::make_shared<const T>(next<T>()) : nullptr;
  }

  std::string_view text_;
};

}  // namespace shardwise
