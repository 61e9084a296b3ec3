#pragma once

#include <gmock/gmock.h>

#include "commpool/commpool.hpp"

namespace commpool::testing {

// Matches a function that throws an Error with this status and this text in its message.
inline auto Fails(commpool_status status, const std::string& text) {
  using ::testing::Property;
  return ::testing::Throws<Error>(::testing::AllOf(
      Property(&Error::status, status), Property(&Error::what, ::testing::HasSubstr(text))));
}

}  // namespace commpool::testing
