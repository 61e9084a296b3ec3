// Repeats a step, and prints how many of its buffers came from the plan.
#include <commpool/commpool.hpp>
#include <cstring>
#include <iostream>

int main() try {
  commpool::Session session = commpool::Session::Connect();
  commpool::Group group = session.OpenGroup({.name = "steps"});
  for (int step = 0; step < 3; ++step) {
    std::memset(group.Acquire(4096).data(), step, 4096);
    group.MarkStep();
  }
  std::cout << group.stats().planned_acquires << "\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
