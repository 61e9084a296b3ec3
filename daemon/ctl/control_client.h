// commpoolctl's calls to the daemon. Only control_client.cc includes gRPC, which is slow to
// compile.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <stop_token>

#include "daemon/base/units.h"
#include "daemon/control/call_table.h"

namespace grpc {
class Channel;
class Status;
}  // namespace grpc

namespace commpool::daemon::ctl {

// What answers each request. These are only declared, for decltype.
#define COMMPOOL_DECLARE(Call, Response) Response ResponseTo(const v1::Call##Request&);
COMMPOOL_EACH_CALL(COMMPOOL_DECLARE)
#undef COMMPOOL_DECLARE

// Every call throws Refusal if the daemon says no, and Failure, saying what to do, if the daemon is
// missing or silent.
class Control {
 public:
  // `timeout` is the deadline of each call. A request on `stop` ends the call in progress.
  explicit Control(const std::filesystem::path& dir, Duration timeout = std::chrono::seconds(10),
                   std::stop_token stop = {});

  template <typename Request>
  auto Call(const Request& request) const {
    decltype(ResponseTo(request)) response;
    Invoke(request, response);
    return response;
  }

  // Joins every page.
  template <typename Request>
  auto List(Request request) const {
    request.set_page_size(kPageSize);
    decltype(ResponseTo(request)) all;
    do {
      const auto page = Call(request);
      all.MergeFrom(page);
      request.set_page_token(page.next_page_token());
    } while (!request.page_token().empty());
    all.clear_next_page_token();
    return all;
  }

  // Calls `started` once no event can be missed, then `handle` until that returns false.
  void Watch(const v1::WatchEventsRequest& request, const std::function<void()>& started,
             const std::function<bool(const v1::Event&)>& handle) const;

 private:
  // Small, because the daemon answers no trainer while it fills a page.
  static constexpr int kPageSize = 1000;

  void Invoke(const google::protobuf::Message& request, google::protobuf::Message& response) const;
  void Check(const grpc::Status& status) const;

  std::filesystem::path socket_;
  Duration timeout_;
  std::stop_token stop_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace commpool::daemon::ctl
