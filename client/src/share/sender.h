// The sending side of a hand-off.
#pragma once

#include <array>
#include <deque>
#include <string>

#include "client/src/share/named.h"
#include "client/src/share/pipe.h"

namespace commpool::client {

// The methods are documented in commpool.h. Not thread-safe.
//
// One slab holds both buckets. A bucket takes parcel after parcel until it is full, and starts
// again from its beginning as soon as every reader has let go of all of them. So with readers that
// keep up, only the first few parcels' worth of each bucket is ever touched.
class Sender : public Resource {
 public:
  struct Config {
    std::string name;
    std::optional<int> gpu;
    int readers = 1;
    Bytes bucket = 0;  // 0 for the default.
    Seconds timeout{};
  };

  Sender(const std::shared_ptr<Session>& session, Config config);

  Bytes bucket_bytes() const { return config_.bucket; }
  std::uint32_t note_format() const { return static_cast<std::uint32_t>(note_format_); }
  std::unique_ptr<View> Next(Bytes least);
  void Post(View& room, Bytes size, std::string_view note, void* stream);
  void Finish();

 private:
  struct Reader {
    Pipe pipe;
    int pid;
    std::array<std::uint64_t, 2> let_go{};
    bool done = false;
  };

  struct Bucket {
    Bytes used = 0;
    Bytes filled = 0;  // How much of it has its pages.
    std::uint64_t parcels = 0;
  };

  void Gather(const std::string& pool, const Deadline& deadline);
  void Greet(const Pipe& door);
  std::optional<int> FindRoom(Bytes least);
  void Broadcast(const Signal& signal, std::string_view note);
  void Listen();
  // Returns false if the timeout passes before `done` is true.
  bool Await(Seconds limit, const std::function<bool()>& done, const Pipe* door = nullptr,
             const Pipe* to_write = nullptr);
  Failure Left(const Reader& reader) const;
  Failure Late(const std::function<bool(const Reader&)>& is_late, std::string_view what) const;
  void CheckUnfinished() const;

  Config config_;
  std::uint64_t note_format_ = UINT32_MAX;
  Bytes alignment_ = 0;
  std::shared_ptr<NamedSlab> slab_;
  std::deque<Reader> readers_;
  std::array<Bucket, 2> buckets_;
  int current_ = 0;
  const View* room_ = nullptr;  // The one that may be posted.
  bool over_ = false;           // It has finished, or failed half way through telling its readers.
};

}  // namespace commpool::client
