#pragma once

#include <gmock/gmock.h>

#include <string>

#include "commpool/commpool.hpp"

namespace commpool::testing {

// Matches a callable that throws a commpool::Error with this status, and `words` in its message.
inline auto FailsWith(commpool_status status, const std::string& words = "") {
  return ::testing::Throws<Error>(
      ::testing::AllOf(::testing::Property("status", &Error::status, status),
                       ::testing::Property("what", &Error::what, ::testing::HasSubstr(words))));
}

}  // namespace commpool::testing
