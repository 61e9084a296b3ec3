#include "tests/client/plan/problems.h"

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <numeric>
#include <random>
#include <tuple>
#include <utility>

namespace commpool::problems {
namespace {

using client::Lifetime;
using client::PackItem;

constexpr Bytes kUnit = 512;
constexpr std::uint64_t kHeight = 1 << 21;  // In units: 1 GiB.

enum class Spread { kUniform, kLogUniform };

// The standard fixes what the engine yields, but not what its distributions make of that.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}

  std::uint64_t Below(std::uint64_t bound) { return engine_() % bound; }

  // From 1 to `most`.
  std::uint64_t UpTo(std::uint64_t most, Spread spread = Spread::kUniform) {
    if (spread == Spread::kUniform) return 1 + Below(most);
    const std::uint64_t top = std::max<std::uint64_t>(most >> Below(10), 1);
    return top - Below((top + 1) / 2);
  }

 private:
  std::mt19937_64 engine_;
};

struct Tile {
  std::uint64_t begin, end, height;
};

// Within one time, releases come before acquires and the order is otherwise random.
Problem Record(const std::vector<Tile>& tiles, Dice& dice) {
  std::vector<std::tuple<std::uint64_t, bool, std::uint64_t, std::size_t>> events;
  for (std::size_t i = 0; i < tiles.size(); ++i) {
    events.emplace_back(tiles[i].begin, true, dice.Below(1 << 30), i);
    events.emplace_back(tiles[i].end, false, dice.Below(1 << 30), i);
  }
  std::sort(events.begin(), events.end());
  Problem items;
  std::vector<std::size_t> item_of(tiles.size());
  std::uint32_t tick = 0;
  for (const auto& [time, acquires, shuffle, tile] : events) {
    if (acquires) {
      item_of[tile] = items.size();
      items.push_back({tiles[tile].height * kUnit, {{tick, tick}}});
    } else {
      items[item_of[tile]].lifetimes[0].end = tick;
    }
    ++tick;
  }
  return items;
}

enum class Victim { kAny, kLarge };

// Cuts tiles in two, or, `pinwheels` times in 100, into five that no straight cut separates.
std::vector<Tile> Cut(std::size_t count, Tile whole, Victim victim, std::uint64_t pinwheels,
                      Dice& dice) {
  std::vector<Tile> tiles = {whole};
  const auto area = [&](std::size_t i) {
    return (tiles[i].end - tiles[i].begin) * tiles[i].height;
  };
  while (tiles.size() < count) {
    std::size_t chosen = dice.Below(tiles.size());
    for (int i = 0; victim == Victim::kLarge && i < 8; ++i) {
      const std::size_t other = dice.Below(tiles.size());
      if (area(other) > area(chosen)) chosen = other;
    }
    const auto [begin, end, height] = tiles[chosen];
    if (end - begin < 3 || height < 3) continue;
    const std::uint64_t early = begin + dice.UpTo(end - begin - 2);
    const std::uint64_t low = dice.UpTo(height - 2);
    if (dice.Below(100) < pinwheels) {
      const std::uint64_t late = early + dice.UpTo(end - early - 1);
      const std::uint64_t high = low + dice.UpTo(height - low - 1);
      tiles[chosen] = {early, late, high - low};
      tiles.push_back({begin, late, low});
      tiles.push_back({late, end, high});
      tiles.push_back({early, end, height - high});
      tiles.push_back({begin, early, height - low});
    } else if (dice.Below(2) == 0) {
      tiles[chosen].end = early;
      tiles.push_back({early, end, height});
    } else {
      tiles[chosen].height = low;
      tiles.push_back({begin, end, height - low});
    }
  }
  return tiles;
}

// Leaves out `holes` in 100. The first moment stays full, so the peak does not change.
void Punch(std::vector<Tile>& tiles, std::uint64_t holes, Dice& dice) {
  std::erase_if(tiles, [&](const Tile& tile) { return tile.begin > 0 && dice.Below(100) < holes; });
}

template <Victim kVictim, std::uint64_t kDuration, std::uint64_t kPinwheels, int kHoles = 0>
Problem Cuts(std::size_t count, std::uint64_t seed) {
  Dice dice(seed);
  std::vector<Tile> tiles =
      Cut(count * 100 / (100 - kHoles), {0, kDuration, kHeight}, kVictim, kPinwheels, dice);
  Punch(tiles, kHoles, dice);
  return Record(tiles, dice);
}

// On a coarse grid, many sizes and times are equal by chance.
Problem CoarseCuts(std::size_t count, std::uint64_t seed) {
  Dice dice(seed);
  return Record(Cut(count, {0, count / 2 + 16, 256}, Victim::kLarge, 0, dice), dice);
}

// Lays tiles like bricks, always into the lowest gap, then levels the top.
template <std::uint64_t kLive, Spread kSpread, std::uint64_t kHoles = 0>
Problem Bricks(std::size_t count, std::uint64_t seed) {
  Dice dice(seed);
  constexpr std::uint64_t kLongest = 16;
  std::vector<std::uint64_t> floor(std::max<std::uint64_t>(count * 4 / kLive, kLongest));
  std::vector<Tile> tiles;
  std::uint64_t ceiling = UINT64_MAX;
  while (true) {
    if (tiles.size() >= count * 9 / 10) ceiling = *std::max_element(floor.begin(), floor.end());
    const auto gap = std::min_element(floor.begin(), floor.end());
    if (*gap == ceiling) break;
    const auto wall = std::find_if(gap, floor.end(), [&](std::uint64_t h) { return h != *gap; });
    const auto begin = static_cast<std::uint64_t>(gap - floor.begin());
    const std::uint64_t length = std::min<std::uint64_t>(dice.UpTo(kLongest), wall - gap);
    // Without tiles that end level with a neighbour, gaps would only ever get narrower.
    const std::uint64_t before = begin > 0 ? gap[-1] : 0;
    const std::uint64_t after = begin + length < floor.size() ? floor[begin + length] : 0;
    const std::uint64_t level = dice.Below(2) == 0 ? before : after;
    std::uint64_t top = *gap + dice.UpTo(kHeight / kLive, kSpread);
    if (level > *gap && dice.Below(4) > 0) top = level;
    if (ceiling != UINT64_MAX) top = ceiling;
    tiles.push_back({begin, begin + length, top - *gap});
    std::fill_n(gap, length, top);
  }
  Punch(tiles, kHoles, dice);
  return Record(tiles, dice);
}

// Splits `total` into at most `parts` heights.
std::vector<std::uint64_t> Split(std::uint64_t total, std::size_t parts, Spread spread,
                                 Dice& dice) {
  std::vector<std::uint64_t> heights(std::min<std::uint64_t>(parts, total));
  for (std::uint64_t& weight : heights) weight = dice.UpTo(1 << 16, spread);
  const std::uint64_t weights = std::reduce(heights.begin(), heights.end());
  for (std::uint64_t& height : heights) height = 1 + (total - heights.size()) * height / weights;
  heights.back() += total - std::reduce(heights.begin(), heights.end());
  return heights;
}

// A full arena of about `live` buffers, in which a few neighbours at a time are released and their
// room is split anew. `holes` in 100 of the pieces stay empty.
Problem Resplit(std::size_t count, std::size_t live, Spread spread, std::uint64_t holes,
                std::uint64_t runs_at_once, std::uint64_t seed) {
  Dice dice(seed);
  struct Piece {
    std::uint64_t begin, height;
    bool empty;
  };
  std::vector<Piece> arena;
  for (const std::uint64_t height : Split(kHeight, live, spread, dice)) {
    arena.push_back({0, height, false});
  }
  std::vector<Tile> tiles;
  std::uint64_t now = 1;
  const auto release = [&](const Piece& piece) {
    if (!piece.empty && piece.begin < now) tiles.push_back({piece.begin, now, piece.height});
  };
  for (; tiles.size() + arena.size() < count; ++now) {
    for (std::uint64_t runs = dice.UpTo(runs_at_once); runs > 0; --runs) {
      const std::size_t run = std::min<std::size_t>(dice.UpTo(4), arena.size());
      auto at = arena.begin() + static_cast<std::ptrdiff_t>(dice.Below(arena.size() - run + 1));
      std::uint64_t room = 0;
      for (const Piece& piece : std::span(at, run)) {
        release(piece);
        room += piece.height;
      }
      const std::size_t parts = dice.UpTo(3) + (arena.size() < live ? 1 : 0);
      at = arena.erase(at, at + static_cast<std::ptrdiff_t>(run));
      for (const std::uint64_t height : Split(room, parts, spread, dice)) {
        at = arena.insert(at, {now, height, dice.Below(100) < holes});
      }
    }
  }
  std::for_each(arena.begin(), arena.end(), release);
  return Record(tiles, dice);
}

template <std::size_t kLive, Spread kSpread, std::uint64_t kHoles = 0, std::uint64_t kRuns = 1>
Problem Arena(std::size_t count, std::uint64_t seed) {
  return Resplit(count, kLive, kSpread, kHoles, kRuns, seed);
}

Problem CrowdedArena(std::size_t count, std::uint64_t seed) {
  return Resplit(count, count / 4 + 1, Spread::kUniform, 0, 1, seed);
}

Problem Scatter(std::size_t count, std::uint64_t longest, Spread spread, std::uint64_t seed) {
  Dice dice(seed);
  std::vector<Tile> tiles;
  tiles.reserve(count);
  for (std::uint64_t now = 0; now < count; ++now) {
    tiles.push_back({now, now + dice.UpTo(longest, spread), dice.UpTo(1 << 16, spread)});
  }
  return Record(tiles, dice);
}

template <std::uint64_t kLongest, Spread kSpread>
Problem Churn(std::size_t count, std::uint64_t seed) {
  return Scatter(count, kLongest, kSpread, seed);
}

template <Spread kSpread>
Problem Crowd(std::size_t count, std::uint64_t seed) {
  return Scatter(count, count, kSpread, seed);
}

}  // namespace

std::span<const Construction> PerfectConstructions() {
  using enum Spread;
  using enum Victim;
  static constexpr auto kAll = std::to_array<Construction>({
      {"Guillotine", Cuts<kAny, 1 << 20, 0>},
      {"GuillotineEven", Cuts<kLarge, 1 << 20, 0>},
      {"GuillotineFewTimes", Cuts<kLarge, 64, 0>},
      {"GuillotineHoles", Cuts<kLarge, 1 << 20, 0, 10>},
      {"GuillotineCoarse", CoarseCuts},
      {"Pinwheels", Cuts<kLarge, 1 << 20, 100>},
      {"PinwheelsAndCuts", Cuts<kAny, 1 << 10, 40>},
      {"PinwheelsHoles", Cuts<kLarge, 1 << 20, 100, 5>},
      {"Bricks", Bricks<12, kUniform>},
      {"BricksLogSizes", Bricks<24, kLogUniform>},
      {"BricksHoles", Bricks<12, kUniform, 10>},
      {"ArenaOf5", Arena<5, kUniform>},
      {"ArenaOf10", Arena<10, kUniform>},
      {"ArenaOf20", Arena<20, kUniform>},
      {"ArenaOf10LogSizes", Arena<10, kLogUniform>},
      {"ArenaOf30LogSizes", Arena<30, kLogUniform>},
      {"ArenaOf12Holes", Arena<12, kUniform, 10>},
      {"ArenaOf20FewHoles", Arena<20, kUniform, 3>},
      {"ArenaOf24ManyHoles", Arena<24, kLogUniform, 20>},
      {"ArenaOf16ShortLives", Arena<16, kUniform, 0, 4>},
      {"ArenaCrowded", CrowdedArena},
  });
  return kAll;
}

std::span<const Construction> RandomConstructions() {
  using enum Spread;
  static constexpr auto kAll = std::to_array<Construction>({
      {"ShortLives", Churn<16, kUniform>},
      {"LongLives", Churn<200, kUniform>},
      {"MixedLives", Churn<400, kLogUniform>},
      {"Crowd", Crowd<kUniform>},
      {"CrowdLogSizes", Crowd<kLogUniform>},
  });
  return kAll;
}

Problem ShardedStep(std::size_t layers, std::size_t prefetch, std::uint64_t seed) {
  Dice dice(seed);
  std::vector<Bytes> pattern(dice.UpTo(3));
  for (Bytes& size : pattern) size = dice.UpTo(1 << 20) * kUnit;
  std::vector<Bytes> units = {dice.UpTo(1 << 21) * kUnit};
  for (std::size_t i = 0; i < layers; ++i) units.push_back(pattern[i % pattern.size()]);
  const Bytes widening = dice.UpTo(2);  // Gradients may be reduced in a wider type.

  Problem items;
  std::uint32_t tick = 0;
  std::deque<std::size_t> gathered, reduced;
  const auto acquire = [&](std::deque<std::size_t>& held, Bytes size) {
    held.push_back(items.size());
    items.push_back({size, {{tick++, 0}}});
  };
  const auto keep = [&](std::deque<std::size_t>& held, std::size_t count) {
    for (; held.size() > count; held.pop_front()) items[held.front()].lifetimes[0].end = tick++;
  };
  for (const Bytes size : units) {
    acquire(gathered, size);
    keep(gathered, prefetch);
  }
  keep(gathered, 0);
  std::size_t next = layers;
  for (std::size_t unit = layers + 1; unit-- > 0;) {
    for (; next > 0 && next + prefetch >= unit; --next) acquire(gathered, units[next]);
    keep(gathered, std::min(prefetch, unit > 0 ? unit - 1 : 0));
    keep(reduced, 0);
    acquire(reduced, units[unit] * widening);
  }
  keep(reduced, 0);
  return items;
}

Problem KindsOfStep(const Problem& step, std::size_t kinds, std::uint64_t seed) {
  Dice dice(seed);
  Problem items = step;
  const auto ticks = static_cast<std::uint32_t>(2 * step.size());
  for (std::uint32_t kind = 1; kind < kinds; ++kind) {
    const std::size_t shared = dice.Below(step.size());
    for (std::size_t i = 0; i < step.size(); ++i) {
      const Lifetime first = step[i].lifetimes[0];
      const Lifetime again = {first.begin + kind * ticks, first.end + kind * ticks};
      if (i < shared) {
        items[i].lifetimes.push_back(again);
      } else if (dice.Below(4) > 0) {
        items.push_back({step[dice.Below(step.size())].size, {again}});
      }
    }
  }
  return items;
}

Bytes PeakLive(std::span<const PackItem> items) {
  std::map<std::uint32_t, Bytes> change;  // Modulo 2^64.
  for (const PackItem& item : items) {
    for (const Lifetime& lifetime : item.lifetimes) {
      change[lifetime.begin] += item.size;
      change[lifetime.end] -= item.size;
    }
  }
  Bytes live = 0;
  Bytes peak = 0;
  for (const auto& [time, bytes] : change) peak = std::max(peak, live += bytes);
  return peak;
}

}  // namespace commpool::problems
