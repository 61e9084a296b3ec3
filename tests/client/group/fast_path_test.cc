// What the library asks of the heap.
#include <gtest/gtest.h>
#include <malloc.h>

#include <cstdlib>

#include "commpool/commpool.hpp"

namespace {

std::size_t allocations = 0;
std::size_t heap_bytes = 0;

}  // namespace

[[gnu::noinline]] void* operator new(std::size_t size) {
  void* memory = std::malloc(size);
  if (memory == nullptr) throw std::bad_alloc();
  ++allocations;
  heap_bytes += ::malloc_usable_size(memory);
  return memory;
}

void* operator new(std::size_t size, const std::nothrow_t& /*unused*/) noexcept {
  return operator new(size);
}

[[gnu::noinline]] void operator delete(void* memory) noexcept {
  heap_bytes -= ::malloc_usable_size(memory);
  std::free(memory);
}

void operator delete(void* memory, std::size_t /*size*/) noexcept { operator delete(memory); }

namespace commpool {
namespace {

void AcquireMany(Group& group, std::uint64_t count) {
  Buffer previous;
  for (std::uint64_t i = 0; i < count; ++i) previous = group.Acquire((1 + i % 7) << 20);
}

TEST(FastPath, APlannedAcquireAllocatesNothing) {
  Group group = Group::DryRun(4096);
  AcquireMany(group, 300);
  EXPECT_GT(allocations, 0);
  group.MarkStep();
  const std::size_t before = allocations;
  AcquireMany(group, 300);
  EXPECT_EQ(allocations, before);
  EXPECT_EQ(group.stats().planned_acquires, 300);
}

TEST(FastPath, AJobThatNeverMarksAStepStopsGrowing) {
  const std::size_t at_start = heap_bytes;
  Group group = Group::DryRun(4096);
  AcquireMany(group, 70'000);
  const std::size_t at_bound = heap_bytes;
  AcquireMany(group, 200'000);
  EXPECT_EQ(heap_bytes, at_bound);
  EXPECT_LT(at_bound - at_start, (1 << 20) + (64 << 10));
}

}  // namespace
}  // namespace commpool
