// Many sessions of the client's own code, heartbeats and all, that each hold leases of one page.
//
// It prints a line when they do. It then answers each line of its input with one, until that ends:
//   release   each session gives one lease back
//   time N    the seconds that each of N calls for a warm slab took, from the sessions in turn
#include <iostream>
#include <list>

#include "client/src/session/session.h"
#include "tests/bench/bench.h"

namespace commpool::bench {
namespace {

class Member {
 public:
  Member(const std::string& dir, int leases)
      : session_(std::make_shared<client::Session>(dir)), pool_(session_->OpenPool("host")) {
    for (int i = 0; i < leases; ++i) Lease();
  }

  void Lease() {
    held_.push_back(session_->Lease(pool_.name, label_, {pool_.granularity}, {}).hold);
  }

  void Release() {
    Require(!held_.empty(), "there is no lease to give back");
    held_.pop_back();
  }

 private:
  const std::shared_ptr<client::Session> session_;
  const client::PoolInfo pool_;
  const client::GroupLabel label_{.id = 1, .name = "bench"};
  std::vector<client::Hold> held_;
};

void Time(std::list<Member>& members, int calls) {
  std::vector<double> times;
  for (auto member = members.begin(); std::ssize(times) < calls;) {
    member->Release();
    times.push_back(SecondsOf([&] { member->Lease(); }));
    if (++member == members.end()) member = members.begin();
  }
  for (const double time : times) std::cout << time << ' ';
}

void Run(const Arguments& arguments) {
  std::list<Member> members;
  for (int i = 0; i < std::stoi(arguments[1]); ++i) {
    members.emplace_back(arguments[0], std::stoi(arguments[2]));
  }
  for (std::string command; std::cout << '\n' << std::flush && std::cin >> command;) {
    if (int calls = 0; command == "time" && std::cin >> calls) {
      Time(members, calls);
    } else {
      Require(command == "release", "unknown command ", command);
      for (Member& member : members) member.Release();
    }
  }
}

}  // namespace
}  // namespace commpool::bench

int main(int argc, char** argv) {
  return commpool::bench::Main(argc, argv, {"DIR", "SESSIONS", "LEASES_EACH"},
                               commpool::bench::Run);
}
