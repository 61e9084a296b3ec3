// The gate that every call which touches GPU memory goes through.
#pragma once

#include <atomic>

namespace commpool::turns {

// A caller counts itself in and then looks at `closed`. The steward sets `closed` and then looks at
// the count. So once it has seen a count of 0, no call is inside and none can get in.
class Gate {
 public:
  // A thread's stay inside. They nest.
  class Pass {
   public:
    enum class IfClosed { kWait, kGiveUp };
    explicit Pass(IfClosed if_closed = IfClosed::kWait);
    Pass(const Pass&) = delete;
    ~Pass();

    // False if it gave up, or the gate will never open again.
    explicit operator bool() const { return entered_; }

   private:
    bool entered_ = true;
  };

  static Gate& Get();
  // In a forked child, whose other threads are gone.
  static void Reset();

  void Close() { closed_ = true; }
  void Open() { closed_ = false; }
  bool closed() const { return closed_; }
  bool empty() const { return inside_ == 0; }
  // Whether a thread is waiting to get in.
  bool awaited() const { return waiting_ > 0; }
  // Whether a call is inside, or has been since the last time that this was asked.
  bool TakeActivity() { return used_.exchange(false) || !empty(); }
  // The process is exiting, and nobody will open the gate again.
  void Abandon() { abandoned_ = true; }
  bool abandoned() const { return abandoned_; }

  // Waits as a thread at the gate does, but only for a moment. Returns whether it is open.
  bool Knock();

  // Stream captures that are open. They change only inside the gate.
  std::atomic<int> captures{0};
  // Waits for the whole GPU that the steward has begun. A capture must not begin during one.
  std::atomic<int> drains{0};

 private:
  bool Enter(Pass::IfClosed if_closed);

  std::atomic<int> inside_{0};
  std::atomic<int> waiting_{0};
  std::atomic<bool> closed_{false};
  std::atomic<bool> used_{false};
  std::atomic<bool> abandoned_{false};
};

}  // namespace commpool::turns
