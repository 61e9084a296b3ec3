// Named buffers and hand-offs between two processes. Work on a simulated stream runs only once
// something waits for it, so a missing wait shows here as wrong bytes.
#include <array>
#include <csignal>
#include <cstring>

#include "tests/contract/fixture.h"

namespace commpool::testing {
namespace {

constexpr std::uint64_t kBucket = 2 * kMiB;

class Sharing : public Contract {
 protected:
  // Runs the two in processes of their own, on one device.
  void WriterAndReader(const std::function<void(Trainer&, const Device&)>& writer,
                       const std::function<void(Trainer&, const Device&)>& reader,
                       const std::vector<int>& statuses = {0, 0}) {
    InTwoRanks(
        [&](Trainer& trainer) { (trainer.index() == 0 ? writer : reader)(trainer, Device(0)); },
        statuses);
  }

  static void Send(Sender& sender, const Device& device, std::uint8_t value) {
    Buffer room = sender.Next(kBucket, device.stream_handle());
    device.Fill(room, value);
    sender.Post(std::move(room), kBucket, std::to_string(value));
  }

  static SendOptions Options(const Device& device, Seconds timeout = kLong) {
    return {.device = device.name(), .bucket_bytes = kBucket, .timeout = timeout};
  }
};

TEST_F(Sharing, PublishWaitsForTheWritersStream) {
  WriterAndReader(
      [](Trainer& trainer, const Device& device) {
        Buffer buffer = trainer.session().Create("weights", 1000, device.name());
        device.Fill(buffer, 7);
        buffer.RecordStream(device.stream_handle());
        buffer.Publish();
        trainer.rank().Barrier();
      },
      [](Trainer& trainer, const Device& device) {
        const Buffer buffer = trainer.session().Open("weights", device.name(), kLong);
        trainer.session().Unlink("weights", device.name());
        EXPECT_EQ(buffer.size(), 1000);
        EXPECT_TRUE(device.Holds(buffer, 7));
        trainer.rank().Barrier();
      });
}

TEST_F(Sharing, PublishedDataOutlivesAKilledWriter) {
  WriterAndReader(
      [](Trainer& trainer, const Device& device) {
        Buffer buffer = trainer.session().Create("weights", kMiB, device.name());
        device.Fill(buffer, 7);
        buffer.Publish(device.stream_handle());
        trainer.rank().Barrier();
        std::raise(SIGKILL);
      },
      [&](Trainer& trainer, const Device& device) {
        trainer.rank().Barrier();
        ASSERT_TRUE(WaitUntil([&] { return daemon().Leases().at(0).holders.empty(); }));
        EXPECT_TRUE(device.Holds(trainer.session().Open("weights", device.name()), 7));
        trainer.session().Unlink("weights", device.name());
      },
      {128 + SIGKILL, 0});
}

TEST_F(Sharing, ANamedBufferIsReleasedOnlyOnceItsStreamIsDone) {
  SKIP_UNLESS_GPU();
  const Device& device = trainer().device();
  Buffer named = trainer().session().Create("scratch", kMiB, device.name());
  Group group = trainer().Open();
  const Buffer copy = trainer().Acquire(group, kMiB);
  device.Fill(named, 5);
  device.stream().Copy(copy.data(), named.data(), kMiB);
  named.Release(device.stream_handle());
  EXPECT_TRUE(device.Holds(copy, 5));
}

TEST_F(Sharing, ABucketIsReusedOnlyAfterTheReadersStreamIsDoneWithIt) {
  static constexpr int kParcels = 8;
  WriterAndReader(
      [](Trainer& trainer, const Device& device) {
        Sender sender = trainer.session().Send("policy", Options(device));
        for (int i = 0; i < kParcels; ++i) Send(sender, device, i + 1);
        sender.Finish();
      },
      [](Trainer& trainer, const Device& device) {
        Group group = trainer.session().OpenGroup({.name = "engine", .device = device.name()});
        std::vector<Buffer> copies;
        Receiver receiver = trainer.session().Receive("policy", device.name(), kLong);
        while (const std::optional<Parcel> parcel = receiver.Next(device.stream_handle())) {
          void* copy = copies.emplace_back(group.Acquire(kBucket, device.stream_handle())).data();
          EXPECT_EQ(parcel->note, std::to_string(copies.size()));
          if (OnGpu()) {
            device.stream().Copy(copy, parcel->buffer.data(), kBucket);
          } else {
            std::memcpy(copy, parcel->buffer.data(), kBucket);
          }
        }
        ASSERT_EQ(copies.size(), kParcels);
        for (int i = 0; i < kParcels; ++i) EXPECT_TRUE(device.Holds(copies[i], i + 1)) << i;
      });
}

TEST_F(Sharing, AReaderThatKeepsBothBucketsKeepsItsDataAndIsNamed) {
  WriterAndReader(
      [](Trainer& trainer, const Device& device) {
        trainer.rank().Barrier();
        Sender sender = trainer.session().Send("policy", Options(device, Seconds(3)));
        Send(sender, device, 1);
        Send(sender, device, 2);
        EXPECT_THAT([&] { Send(sender, device, 3); }, FailsWith(COMMPOOL_TIMEOUT, "both buckets"));
      },
      [](Trainer& trainer, const Device& device) {
        trainer.rank().Barrier();
        Receiver receiver = trainer.session().Receive("policy", device.name(), kLong);
        const std::array kept{receiver.Next().value(), receiver.Next().value()};
        EXPECT_THAT([&] { std::ignore = receiver.Next(); },
                    FailsWith(COMMPOOL_UNAVAILABLE, "incomplete"));
        EXPECT_TRUE(device.Holds(kept[0].buffer, 1));
        EXPECT_TRUE(device.Holds(kept[1].buffer, 2));
      });
}

TEST_F(Sharing, ASendersDeathIsAnErrorForItsReader) {
  WriterAndReader(
      [](Trainer& trainer, const Device& device) {
        Sender sender = trainer.session().Send("policy", Options(device));
        Send(sender, device, 1);
        std::raise(SIGKILL);
      },
      [](Trainer& trainer, const Device& device) {
        Receiver receiver = trainer.session().Receive("policy", device.name(), kLong);
        EXPECT_TRUE(device.Holds(receiver.Next().value().buffer, 1));
        EXPECT_THAT([&] { std::ignore = receiver.Next(); },
                    FailsWith(COMMPOOL_UNAVAILABLE, "died"));
      },
      {128 + SIGKILL, 0});
}

TEST_F(Sharing, AReadersDeathIsAnErrorForItsSender) {
  WriterAndReader(
      [](Trainer& trainer, const Device& device) {
        Sender sender = trainer.session().Send("policy", Options(device));
        Send(sender, device, 1);
        EXPECT_THAT([&] { sender.Finish(); }, FailsWith(COMMPOOL_UNAVAILABLE, "died"));
      },
      [](Trainer& trainer, const Device& device) {
        Receiver receiver = trainer.session().Receive("policy", device.name(), kLong);
        const std::optional<Parcel> parcel = receiver.Next();
        std::raise(SIGKILL);
      },
      {0, 128 + SIGKILL});
}

}  // namespace
}  // namespace commpool::testing
