#include "daemon/control/control_server.h"

#include <absl/synchronization/mutex.h>
#include <grpc/grpc.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/grpcpp.h>
#include <sys/stat.h>

#include <deque>
#include <set>
#include <thread>

#include "commpool/v1/allocator.grpc.pb.h"
#include "daemon/base/log.h"
#include "daemon/base/text.h"
#include "daemon/control/address.h"
#include "daemon/control/calls.h"
#include "daemon/control/messages.h"
#include "daemon/control/reflection.h"
#include "daemon/session/tenant.h"

namespace commpool::daemon {
namespace {

// Enough for the death of a process with 10,000 leases, each of which expires and then ends.
constexpr std::size_t kMaxUnsentEvents = 32'768;
// How long a client that has stopped reading can delay the daemon's exit.
constexpr std::chrono::milliseconds kShutdownGrace(250);

grpc::Status ToStatus(const Failure& failure) {
  static const std::map<Code, grpc::StatusCode> codes = {
      {Code::kInvalidArgument, grpc::INVALID_ARGUMENT},
      {Code::kNotFound, grpc::NOT_FOUND},
      {Code::kOutOfMemory, grpc::RESOURCE_EXHAUSTED},
      {Code::kUnavailable, grpc::UNAVAILABLE},
      {Code::kFailedPrecondition, grpc::FAILED_PRECONDITION},
      {Code::kAlreadyExists, grpc::ALREADY_EXISTS},
      {Code::kTimeout, grpc::DEADLINE_EXCEEDED}};
  return {codes.contains(failure.code()) ? codes.at(failure.code()) : grpc::INTERNAL,
          Printable(failure.what())};
}

// One WatchEvents call. gRPC's callbacks are posted to the loop, so its state needs no lock.
class EventStream final : public grpc::ServerWriteReactor<v1::Event> {
 public:
  EventStream(EventLoop& loop, std::set<EventStream*>& open) : loop_(loop), open_(open) {}

  void Open(std::optional<PoolId> pool, std::string tenant) {
    pool_ = pool;
    tenant_ = std::move(tenant);
    open_.insert(this);
    StartSendInitialMetadata();
  }

  void Push(const Lease& lease, const std::shared_ptr<const v1::Event>& event) {
    if (last_status_ || (pool_ && *pool_ != lease.pool)) return;
    if (!tenant_.empty() && tenant_ != lease.tenant) return;
    if (unsent_.size() == kMaxUnsentEvents) {
      unsent_.clear();
      End({grpc::RESOURCE_EXHAUSTED, Cat("this watcher fell ", kMaxUnsentEvents,
                                         " events behind. Watch again, and list the leases.")});
      return;
    }
    unsent_.push_back(event);
    Proceed();
  }

  // Ends the call once the events before have been sent. Only the first status counts.
  void End(grpc::Status status) {
    if (last_status_) return;
    last_status_ = std::move(status);
    Proceed();
  }

 private:
  void Proceed() {
    if (sending_ || finished_) return;
    if (!unsent_.empty()) {
      sending_ = std::move(unsent_.front());
      unsent_.pop_front();
      StartWrite(sending_.get());
    } else if (last_status_) {
      finished_ = true;
      Finish(*last_status_);
    }
  }

  void OnWriteDone(bool ok) override {
    loop_.Post([this, ok] {
      sending_.reset();
      if (!ok) {
        unsent_.clear();
        End(grpc::Status::CANCELLED);
      }
      Proceed();
    });
  }

  void OnCancel() override {
    loop_.Post([this] { End(grpc::Status::CANCELLED); });
  }

  void OnDone() override {
    loop_.Post([this] {
      open_.erase(this);
      delete this;
    });
  }

  EventLoop& loop_;
  std::set<EventStream*>& open_;
  std::optional<PoolId> pool_;
  std::string tenant_;
  std::deque<std::shared_ptr<const v1::Event>> unsent_;
  std::shared_ptr<const v1::Event> sending_;
  std::optional<grpc::Status> last_status_;
  bool finished_ = false;
};

class AllocatorService final : public v1::Allocator::CallbackService {
 public:
  AllocatorService(EventLoop& loop, Engine& engine) : loop_(loop), engine_(engine) {
    engine_.SetListener([this](const Event& event) { Publish(event); });
  }
  ~AllocatorService() override { engine_.SetListener(nullptr); }

  void EndStreams() {
    for (EventStream* stream : streams_) {
      stream->End({grpc::UNAVAILABLE, "commpoold is shutting down"});
    }
  }

 private:
  using Context = grpc::CallbackServerContext;
  using Reactor = grpc::ServerUnaryReactor;

// Overrides the call of that name with its function in calls.h.
#define COMMPOOL_SERVE(Call, Response)                               \
  Reactor* Call(Context* context, const v1::Call##Request* request,  \
                std::type_identity_t<Response>* response) override { \
    return Serve(daemon::Call, context, request, response);          \
  }
  COMMPOOL_EACH_CALL(COMMPOOL_SERVE)
#undef COMMPOOL_SERVE

  Reactor* AcquireLease(Context* context, const v1::AcquireLeaseRequest* request,
                        v1::Lease* response) override {
    return OnLoop(context, [this, context, request, response](Reactor* reactor) {
      const auto on_answer = [this, context, response, reactor](Engine::Answer answer) {
        if (const auto* failure = std::get_if<const Failure*>(&answer)) {
          return reactor->Finish(ToStatus(**failure));
        }
        const Lease& lease = *std::get<const Lease*>(answer);
        if (HasGivenUp(*context)) {
          loop_.Post([this, id = lease.id] { TakeBack(id); });
          return reactor->Finish(grpc::Status::CANCELLED);
        }
        *response = ToProto(engine_.ledger(), lease);
        reactor->Finish(grpc::Status::OK);
      };
      if (HasGivenUp(*context)) return reactor->Finish(grpc::Status::CANCELLED);
      engine_.Request(FromProto(engine_.ledger(), *request, own_tenant_), on_answer);
    });
  }

  grpc::ServerWriteReactor<v1::Event>* WatchEvents(Context* /*context*/,
                                                   const v1::WatchEventsRequest* request) override {
    auto* stream = new EventStream(loop_, streams_);  // It deletes itself.
    loop_.Post([this, stream, request] {
      try {
        if (const int most = engine_.ledger().limits().watchers; std::ssize(streams_) >= most) {
          throw Failure(Code::kOutOfMemory, "the daemon is at its limit of ", most, " watchers.")
              .WithAdvice("End one, or raise limits.watchers.");
        }
        stream->Open(PoolFilter(engine_.ledger(), request->pool()),
                     TenantFilter(request->tenant()));
      } catch (const Failure& failure) {
        stream->End(ToStatus(failure));
      }
    });
    return stream;
  }

  static bool HasGivenUp(const Context& context) {
    return context.IsCancelled() || context.deadline() <= std::chrono::system_clock::now();
  }

  // Its caller never learned the id, so nobody else would release it.
  void TakeBack(LeaseId id) {
    engine_.Apply([id](Ledger& ledger) {
      const auto lease = ledger.leases().find(id);
      if (lease != ledger.leases().end() && lease->second.held_by_ttl()) ledger.Release(id);
    });
  }

  // Runs `start` on the loop. It either throws or sees to it that the call is finished.
  Reactor* OnLoop(Context* context, std::function<void(Reactor*)> start) {
    Reactor* reactor = context->DefaultReactor();
    loop_.Post([this, reactor, start = std::move(start)] {
      try {
        engine_.Advance();
        start(reactor);
      } catch (const Failure& failure) {
        reactor->Finish(ToStatus(failure));
      }
    });
    return reactor;
  }

  template <typename Request, typename Response>
  Reactor* Serve(void (*call)(Engine&, const Request&, Response&), Context* context,
                 const Request* request, Response* response) {
    return OnLoop(context, [this, call, request, response](Reactor* reactor) {
      call(engine_, *request, *response);
      reactor->Finish(grpc::Status::OK);
    });
  }

  void Publish(const Event& event) {
    if (streams_.empty()) return;
    const auto message = std::make_shared<const v1::Event>(ToProto(engine_.ledger(), event));
    for (EventStream* stream : streams_) stream->Push(event.lease, message);
  }

  EventLoop& loop_;
  Engine& engine_;
  const std::string own_tenant_ = TenantOfProcess(::geteuid(), ::getpid());
  std::set<EventStream*> streams_;
};

// One reflection call: a request, its response, and again. It deletes itself.
class ReflectionStream final : public grpc::ServerGenericBidiReactor {
 public:
  explicit ReflectionStream(const Reflection& reflection) : reflection_(reflection) {
    StartRead(&in_);
  }

 private:
  void OnReadDone(bool ok) override {
    Reflection::Request request;
    if (!ok) {
      Finish(grpc::Status::OK);
    } else if (grpc::SerializationTraits<Reflection::Request>::Deserialize(&in_, &request).ok()) {
      const grpc::Slice response(reflection_.Answer(request).SerializeAsString());
      out_ = grpc::ByteBuffer(&response, 1);
      StartWrite(&out_);
    } else {
      Finish({grpc::INVALID_ARGUMENT, "the message is not a ServerReflectionRequest"});
    }
  }

  void OnWriteDone(bool ok) override { ok ? StartRead(&in_) : Finish(grpc::Status::CANCELLED); }
  void OnDone() override { delete this; }

  const Reflection& reflection_;
  grpc::ByteBuffer in_;
  grpc::ByteBuffer out_;
};

// Generic, so that one implementation serves both versions of the protocol.
class ReflectionService final : public grpc::CallbackGenericService {
  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* context) override {
    if (Reflection::Serves(context->method())) return new ReflectionStream(reflection_);
    return CallbackGenericService::CreateReactor(context);
  }

  const Reflection reflection_;
};

}  // namespace

class ControlServer::Impl {
 public:
  Impl(EventLoop& loop, Engine& engine, const std::filesystem::path& socket)
      : loop_(loop), allocator_(loop, engine) {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::ServerBuilder builder;
    builder.AddListeningPort(GrpcAddress(socket), grpc::InsecureServerCredentials());
    // By default gRPC hangs up on a client that pings more often than once in five minutes.
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
    builder.RegisterService(&allocator_);
    builder.RegisterCallbackGenericService(&reflection_);
    // gRPC binds the socket itself, and a chmod afterwards would leave a moment to connect in.
    const mode_t mask = ::umask(0177);
    server_ = builder.BuildAndStart();
    ::umask(mask);
    if (server_ == nullptr) throw Failure(Code::kInternal, "cannot listen on ", socket);
    server_->GetHealthCheckService()->SetServingStatus(v1::Allocator::service_full_name(), true);
  }

  void Shutdown() {
    allocator_.EndStreams();
    const std::jthread stopper([this] {
      server_->GetHealthCheckService()->Shutdown();
      server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
      loop_.Post([this] { loop_.Stop(); });
    });
    loop_.Run();
  }

 private:
  EventLoop& loop_;
  AllocatorService allocator_;
  ReflectionService reflection_;
  std::unique_ptr<grpc::Server> server_;
};

ControlServer::ControlServer(EventLoop& loop, Engine& engine, const std::filesystem::path& socket) {
  // Debian builds Abseil with this on, and it adds a third to the time of a call.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // Otherwise any client could fill the log by sending strings that are not UTF-8.
  google::protobuf::SetLogHandler([](google::protobuf::LogLevel, const char*, int,
                                     const std::string& message) { Log(Level::kDebug, message); });
  // Never undone. For ten seconds after a large reply, gRPC's last shutdown would wait on a poller.
  grpc_init();
  impl_ = std::make_unique<Impl>(loop, engine, socket);
}

ControlServer::~ControlServer() = default;

void ControlServer::Shutdown() { impl_->Shutdown(); }

}  // namespace commpool::daemon
