// The kinds of lease, which are what operators see, and how each behaves.
#pragma once

#include <array>
#include <cstddef>

namespace commpool::daemon {

// The numbers are those of LeaseKind in proto/.
enum class Kind {
  kGroup = 1,
  kClaim,
  kBuffer,
  kHandoff,
  kManual,
  kRegion,
  kParked,
  kPromise,
  kVersion,
};

enum class Form {
  kRoom,  // A count of bytes.
  kSlab,  // Room with an fd.
  kName,  // A slab that others may open.
};

struct KindTraits {
  const char* word;
  Form form;
  bool own_ttl = false;       // Publishing it is a hold, which lasts for that TTL.
  bool drafted = false;       // It can exist before it has its name.
  bool stays_mapped = false;  // On the host, its holders keep its slab mapped after it has ended.
  bool resizable = false;     // Its holder may change its size, and pay for it with a promise.
  bool of_region = false;     // Its label is a region's, and not a group's.
  bool quiet = false;         // A switch makes hundreds, so they are logged only at debug level.
};

// In the order of Kind.
inline constexpr auto kKinds = std::to_array<KindTraits>({
    {.word = "group", .form = Form::kSlab},
    {.word = "claim", .form = Form::kRoom, .resizable = true},
    {.word = "buffer", .form = Form::kName, .own_ttl = true},
    {.word = "handoff", .form = Form::kName, .drafted = true},
    {.word = "manual", .form = Form::kName, .own_ttl = true},
    {.word = "region", .form = Form::kRoom, .resizable = true, .of_region = true},
    {.word = "parked", .form = Form::kSlab, .stays_mapped = true, .of_region = true, .quiet = true},
    {.word = "promise", .form = Form::kRoom, .quiet = true},
    {.word = "version",
     .form = Form::kName,
     .own_ttl = true,
     .drafted = true,
     .stays_mapped = true},
});

constexpr const KindTraits& TraitsOf(Kind kind) {
  return kKinds[static_cast<std::size_t>(kind) - 1];
}

}  // namespace commpool::daemon
