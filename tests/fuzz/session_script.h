// Reads a fuzzer's bytes as requests. Any bytes make requests that are nearly right, so that few
// runs end in the parser; the session fuzzer also sends bytes as they are.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <vector>

#include "commpool/v1/session.pb.h"

namespace commpool::daemon {

inline constexpr std::uint64_t kPage = 4096;

class Script {
 public:
  explicit Script(std::span<const std::uint8_t> bytes) : rest_(bytes) {}

  bool ended() const { return rest_.empty(); }

  // Each gives its first choice once the bytes have ended.
  unsigned Below(unsigned bound);
  bool OneIn(unsigned odds) { return Below(odds) == odds - 1; }
  template <typename Value>
  Value OneOf(std::initializer_list<Value> values) {
    return values.begin()[Below(values.size())];
  }
  std::string Text();
  std::string Name();
  std::uint64_t Size();

  // `held` are the leases that the client has been granted, and `token` is its session's.
  v1::SessionRequest Request(std::uint64_t id, const std::vector<std::uint64_t>& held,
                             std::uint64_t token);

 private:
  std::string Pool();
  std::uint64_t Timeout();
  void Group(v1::GroupLabel& group);

  std::span<const std::uint8_t> rest_;
};

}  // namespace commpool::daemon
