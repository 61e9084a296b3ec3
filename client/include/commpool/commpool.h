/* commpool: communication buffers, cut from slabs that the node's daemon leases out.
 *
 * Conventions
 * - A call that can fail returns a commpool_status. On failure it writes to no output, and
 *   commpool_last_error() says what failed.
 * - Handles are opaque. Each is freed by exactly one call, named beside it, which takes NULL.
 *   They may be freed in any order, except that a turn is not called once one of its groups is.
 * - Every call is thread-safe, except that a handle must not be used once it is being freed, and
 *   that a sender or a receiver is for one thread at a time.
 * - Giving something back does not depend on the daemon. One that has not answered within 0.2 s
 *   hears of it later, and is not waited for again until it does answer.
 * - A forked child inherits no slab and no session. There, closing or freeing an inherited handle
 *   does nothing and other calls on it fail. The child may connect for itself.
 * - Structs begin with their own size, so that they can grow: zero them, then set `struct_size`.
 * - Times are in seconds. Labels are UTF-8, of at most 256 bytes, and are copied.
 * - A `device` is "cpu" or "cuda:N". NULL and "host" mean "cpu".
 * - While the daemon is away, as in a restart, a call that needs it waits out its `timeout`, or one
 *   lease TTL if that is 0, and then fails with COMMPOOL_UNAVAILABLE. Sessions reconnect by
 *   themselves and keep what they hold.
 * - A `stream` is a cudaStream_t or CUstream of the device's primary context, and must outlive the
 *   group. NULL is the legacy default stream. Host groups ignore streams.
 * - "Collective" means that every rank of the group makes the call at the same point. Such a call
 *   fails on every rank that came or on none: with COMMPOOL_RANK_MISMATCH, COMMPOOL_TIMEOUT or the
 *   failure of one rank, naming that rank. Ranks wait for each other only if the group registers
 *   its slabs or has `check` set; but if it has an exchange, always to suspend, resume or wait for
 *   room. */
#ifndef COMMPOOL_COMMPOOL_H_
#define COMMPOOL_COMMPOOL_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum commpool_status {
  COMMPOOL_OK = 0,
  COMMPOOL_INVALID_ARGUMENT = 1,
  COMMPOOL_NOT_FOUND = 2,           /* No such device, pool or name. */
  COMMPOOL_OUT_OF_MEMORY = 3,       /* It names who holds the bytes, or the limit. */
  COMMPOOL_TIMEOUT = 4,             /* The message says what was waited for. */
  COMMPOOL_UNAVAILABLE = 5,         /* The daemon, the pool or the other side is gone. */
  COMMPOOL_RANK_MISMATCH = 6,       /* The ranks of a group did different things. */
  COMMPOOL_FAILED_PRECONDITION = 7, /* Closed, suspended, still in use, or a forked child. */
  COMMPOOL_PERMISSION_DENIED = 8,
  COMMPOOL_UNSUPPORTED = 9,    /* The driver or NCCL lacks something. */
  COMMPOOL_INTERNAL = 10,      /* A system, driver or NCCL call failed. */
  COMMPOOL_ALREADY_EXISTS = 11 /* The name is in use. */
} commpool_status;

/* The message of this thread's latest failure. Valid until its next one. Never NULL. */
const char* commpool_last_error(void);

/* How many bytes at its start say what failed. The rest says what the caller can do about it. */
size_t commpool_last_error_cause_size(void);

/* The library's release, such as "0.1.0". */
const char* commpool_version(void);

/* Tells the daemon that this process is ending normally, so that its end is not logged as a death.
 * exit(0) does that by itself, so call it only before _exit(0). It releases nothing. */
void commpool_announce_exit(void);

/* Receives each warning: that a setting makes NCCL ignore registrations, say. It may run inside a
 * call on a group, and must make no call on that group. */
typedef void (*commpool_warning_handler)(const char* message);

/* NULL restores the default, which writes to stderr. */
void commpool_set_warning_handler(commpool_warning_handler handler);

/* Is called about ten times a second by a thread that is waiting for room, a name, the daemon, the
 * other side of a hand-off or another thread's call. Nonzero ends that wait with
 * COMMPOOL_TIMEOUT. It may release and close things, the group that is waiting too, or exit. */
typedef int (*commpool_interrupt_handler)(void);

/* NULL, the default, interrupts nothing. */
void commpool_set_interrupt_handler(commpool_interrupt_handler handler);

/* Is called when the pool has room for a slab and the GPU's driver has none, after which the slab
 * is tried for once more. It is also called before regions resume, or wait to grow. It should give
 * the driver back what the application has cached. It runs inside the call that needs the slab, but
 * never during a capture of the group's streams. It may release buffers, and must make no other
 * call on that group. */
typedef void (*commpool_full_device_handler)(void);

/* NULL, the default, makes the first refusal final. */
void commpool_set_full_device_handler(commpool_full_device_handler handler);

/* ---- Sessions ---- */

/* A connection to the daemon. A thread of its own keeps all its leases alive. */
typedef struct commpool_session commpool_session;

/* Connects to the daemon that serves `dir`. NULL means $COMMPOOL_DIR, then /run/commpool.
 * A daemon that is older than this library is refused, with COMMPOOL_UNAVAILABLE. */
commpool_status commpool_connect(const char* dir, commpool_session** session);

/* The same. The names of the session's buffers, versions and hand-offs are apart from those in any
 * other namespace, and operators see them under `job`, as they do all else of the session that
 * names no job. NULL, which commpool_connect passes, means $COMMPOOL_NAMESPACE and $COMMPOOL_JOB.
 * An empty string means none. */
commpool_status commpool_connect_as(const char* dir, const char* name_space, const char* job,
                                    commpool_session** session);

/* Makes the calls on this handle fail with COMMPOOL_FAILED_PRECONDITION, those that are waiting on
 * other threads too. What was made from the session goes on. The handle must still be freed. */
void commpool_session_close(commpool_session* session);

/* Frees the handle. The connection ends when all that was made from the session is gone. */
void commpool_session_destroy(commpool_session* session);

/* ---- Groups ---- */

/* One rank's slabs on one device, and the communicators that use them. Where a buffer is placed
 * depends only on the order of calls, so ranks that make the same calls get the same offsets.
 *
 * Calls on a group run one at a time. One that has a `timeout` waits no longer than that for
 * another thread's. A call that waits for room holds up only those that may need the other ranks,
 * or must wait for room too. With no timeout, these fail with COMMPOOL_OUT_OF_MEMORY. */
typedef struct commpool_group commpool_group;

typedef struct commpool_buffer commpool_buffer;

typedef enum commpool_registration {
  COMMPOOL_REGISTRATION_DEFAULT = 0, /* LOCAL on a GPU, NONE on the host. */
  COMMPOOL_REGISTRATION_NONE = 1,
  COMMPOOL_REGISTRATION_LOCAL = 2,    /* ncclCommRegister */
  COMMPOOL_REGISTRATION_SYMMETRIC = 3 /* ncclCommWindowRegister */
} commpool_registration;

/* An all-gather of a few bytes between the ranks of a group. `round` counts from 0 on each rank.
 *
 * Offers the `size` bytes at `mine`, and waits at most `timeout` for the other ranks. For each rank
 * r that came, this one included, it copies r's bytes to `all + r * size` and sets `came[r]` to 1.
 * Returns 0, also when some rank did not come, or anything else if the transport broke.
 * It may release buffers, read the stats and close the group, but make no other call on it. */
typedef int (*commpool_exchange)(void* context, uint64_t round, const void* mine, size_t size,
                                 void* all, uint8_t* came, double timeout);

typedef struct commpool_group_options {
  size_t struct_size;
  const char* name;   /* For operators. Required. */
  const char* device; /* "cpu" or "cuda:N". NULL means "cpu". */
  const char* job;    /* For operators. NULL means the session's. */
  int32_t rank;
  int32_t size; /* The number of ranks. 0 means 1. */
  commpool_registration registration;
  /* Nonzero: the ranks compare every request, and commpool_group_acquire is collective. */
  int32_t check;
  /* Nonzero: released buffers are filled with 0xff, a NaN, so that a late reader shows. */
  int32_t poison;
  /* How the ranks reach each other. A group of several ranks needs one of the two if it registers
   * or checks. `exchange_communicator` is an ncclComm_t over the same ranks, used for nothing else,
   * that outlives the group. It cannot tell which rank is missing; abort it after a timeout. */
  commpool_exchange exchange;
  void* exchange_context;
  void* exchange_communicator;
  /* The longest wait for the other ranks, or for streams to finish. 0 means 300. */
  double timeout;
} commpool_group_options;

/* Opens a group that holds no memory yet. Collective if it is given an exchange. */
commpool_status commpool_group_open(commpool_session* session,
                                    const commpool_group_options* options, commpool_group** group);

/* Opens a dry run: a group that places buffers as a real one would in a pool of this granularity
 * (2 MiB on a GPU), but has no daemon and no memory. Its buffers' data is NULL. */
commpool_status commpool_group_open_dry_run(uint64_t granularity, commpool_group** group);

/* Adds an ncclComm_t for the group's slabs to be registered with, once each. Every rank adds its
 * communicators in the same order; each may span only some of the ranks. It takes effect at the
 * next commpool_group_reserve or commpool_group_mark_step. Adding one twice does nothing.
 *
 * NCCL does not lock its registrations: no other thread may use the communicator during reserve,
 * mark_step, trim or close. Before destroying the communicator, close the group or call
 * commpool_communicator_deregister. */
commpool_status commpool_group_add_communicator(commpool_group* group, void* communicator,
                                                const char* name);

typedef struct commpool_registration_info {
  size_t struct_size;
  /* How the latest slab was registered: NONE if NCCL skipped it, and DEFAULT before the first. It
   * is LOCAL in a SYMMETRIC group where NCCL has no windows for the communicator. */
  commpool_registration registration;
  int32_t nccl_version; /* As ncclGetVersion gives it. */
  /* What keeps NCCL from using a registration of each kind, and what to do about it. NULL if
   * nothing is known to. The texts live for ever. */
  const char* local_obstacle;
  const char* window_obstacle;
} commpool_registration_info;

/* Says how the group's slabs are registered with a communicator that has been added. */
commpool_status commpool_group_registration(commpool_group* group, void* communicator,
                                            commpool_registration_info* info);

/* Leases and registers one more slab of `size` bytes, for callers who know what they need. From
 * then on buffers are cut from the reserved slabs, and steps are compared but not planned. Waits up
 * to `timeout` for room if the group holds nothing yet; with an exchange, all ranks get theirs or
 * none does, so two groups never deadlock. Collective. */
commpool_status commpool_group_reserve(commpool_group* group, uint64_t size, double timeout);

/* Hands out `size` bytes, aligned to 512, with undefined contents, for use on `stream`. That stream
 * is made to wait for the memory's earlier users; the host does not wait.
 *
 * A buffer that neither the plan nor a reserved slab has room for comes from an unregistered slab,
 * which may take a call to the daemon. That call waits up to `timeout` for room if the group holds
 * nothing else, and otherwise succeeds or fails at once. If the group has registered slabs, such a
 * departure is collective. Ranks with an exchange wait only together: for their first buffer since
 * opening or trimming, which a `timeout` makes collective.
 *
 * While `stream` is capturing a graph, no slab is leased: a buffer that the group's slabs have no
 * room for is COMMPOOL_UNSUPPORTED. The capture reuses what it releases, by the plan if there is
 * one. That memory is then pinned: nothing else gets it until commpool_group_unpin, and the plan's
 * slab is pinned whole. Finish the earlier work on the capture's streams before capturing. */
commpool_status commpool_group_acquire(commpool_group* group, uint64_t size, void* stream,
                                       double timeout, commpool_buffer** buffer);

/* Marks the end of a step. The first step is recorded, packed into one slab and registered here;
 * steps that repeat it then make no call to the daemon. A step that differs joins the plan at a
 * later boundary. Live buffers never move. Does nothing while one of the group's streams is
 * capturing a graph, when reserve, trim, unpin and close are COMMPOOL_UNSUPPORTED. Collective. */
commpool_status commpool_group_mark_step(commpool_group* group);

/* Gives back every slab that has no live buffer, and forgets the plan. Collective. */
commpool_status commpool_group_trim(commpool_group* group);

/* Says that the graphs captured so far will not be launched again, after the launches now on
 * `stream`. Their buffers can then be reused. Every rank calls it at the same point. */
commpool_status commpool_group_unpin(commpool_group* group, void* stream);

/* Gives back every slab, and keeps the plan. Until it resumes the group hands out nothing. Fails
 * with COMMPOOL_FAILED_PRECONDITION, naming it, if a buffer is live. Suspending twice does nothing.
 * Collective. */
commpool_status commpool_group_suspend(commpool_group* group);

/* Waits up to `timeout` for room for the slabs that the group had, leases them on all ranks or on
 * none, and registers them. After a failure it is still suspended, and holds nothing. Does nothing
 * to a group that is not suspended. Collective. */
commpool_status commpool_group_resume(commpool_group* group, double timeout);

/* For when the ranks' communicators have been destroyed and made again, best while the group is
 * suspended. Replaces the exchange, given as in commpool_group_options, and forgets every
 * communicator without calling NCCL: add the new ones. Collective, over the new exchange. */
commpool_status commpool_group_rebind(commpool_group* group, commpool_exchange exchange,
                                      void* exchange_context, void* exchange_communicator);

/* The two functions of a torch.cuda.memory.CUDAPluggableAllocator. Any thread may call them. */
typedef struct commpool_allocator {
  /* Leases a slab of its own that NCCL can register. On failure it writes the cause to stderr and
   * returns NULL: also once the group is closed, and while `stream` is capturing a graph. */
  void* (*allocate)(size_t size, int device, void* stream);
  /* Waits for `stream`, and gives the slab back. Works after the group is gone. */
  void (*free)(void* data, size_t size, int device, void* stream);
} commpool_allocator;

/* For an allocator that cuts up and registers its own segments; the group does neither. At most 64
 * groups of a process can have one at a time. GPU groups only. */
commpool_status commpool_group_allocator(commpool_group* group, commpool_allocator* allocator);

/* Waits for the group's streams, deregisters its slabs and gives them back. A slab with live
 * buffers stays valid, and goes back with the last of them. Destroy graphs first: this unpins.
 * Outside a capture, the group is closed even if this fails. Closing twice does nothing.
 *
 * A call that is waiting for room or the daemon fails with COMMPOOL_FAILED_PRECONDITION. From
 * inside one of the group's own calls, as in a handler, this abandons the group. Collective. */
commpool_status commpool_group_close(commpool_group* group);

/* Closes the group without any call to NCCL or to the other ranks, which is the way out after an
 * abort or a dead peer. NCCL keeps the memory of registered slabs, so those stay charged until each
 * of the group's ranks on this node has exited, or has made one of the calls under "Communicators".
 * Pinned buffers stay pinned. Does nothing to a closed group. It never waits for a call that is in
 * the exchange: the slabs then go back when that call ends. */
commpool_status commpool_group_abandon(commpool_group* group);

/* Abandons the group if it is still open, and frees the handle. */
void commpool_group_destroy(commpool_group* group);

typedef struct commpool_stats {
  size_t struct_size;
  uint64_t reserved_bytes; /* In all the group's slabs. */
  uint64_t peak_reserved_bytes;
  uint64_t live_bytes; /* In buffers that have not been released, at the sizes asked for. */
  uint64_t peak_live_bytes;
  uint64_t registered_bytes; /* In slabs that are registered with at least one communicator. */
  uint64_t planned_bytes;    /* What the plan spans, or 0 if there is none. */
  uint64_t live_buffers;
  uint64_t pinned_buffers; /* Of `live_buffers`, those that only a graph still holds. */
  uint64_t segment_bytes;  /* Leased by the group's allocator, on top of `reserved_bytes`. */
  uint64_t slabs;
  uint64_t deposited_slabs; /* Of `slabs`, those that this process created for the daemon. */
  uint64_t communicators;
  uint64_t local_ranks; /* How many of the ranks share this one's daemon, itself included. */
  /* Counts since the group was opened. */
  uint64_t acquires;
  uint64_t planned_acquires;
  uint64_t steps;
  uint64_t plans;
  uint64_t departures;    /* Steps that left the plan, and buffers that no reserved slab held. */
  uint64_t daemon_calls;  /* Not counting heartbeats. */
  uint64_t registrations; /* One for each slab and communicator. */
  uint64_t exchanges;
  uint64_t suspended_bytes; /* What commpool_group_resume will wait for. */
} commpool_stats;

/* Never waits for a call in progress on another thread: it reports the state before that call. */
commpool_status commpool_group_stats(commpool_group* group, commpool_stats* stats);

/* One buffer of one kind of step in the plan. Time counts that step's acquires and releases. */
typedef struct commpool_plan_entry {
  uint64_t kind; /* Which of the plan's kinds of step, from 0. */
  uint64_t offset;
  uint64_t size;
  uint64_t acquired_at;
  uint64_t released_at;
} commpool_plan_entry;

/* Copies at most `capacity` entries, and sets `count` to how many the plan has. As
 * commpool_group_stats, it never waits. */
commpool_status commpool_group_plan(commpool_group* group, commpool_plan_entry* entries,
                                    size_t capacity, size_t* count);

/* ---- Communicators ---- */

/* These take an ncclComm_t, and apply to all this process's groups, abandoned ones too. They do
 * nothing to a communicator that no group has been given, or in a forked child. */

/* Whether any slab is registered with it. NCCL reads freed memory if it is destroyed in that state.
 */
int32_t commpool_communicator_has_registrations(void* communicator);

/* Deregisters every slab from it. Groups that are open keep their slabs. First make sure that every
 * rank of the communicator has finished its collectives, and afterwards that every rank has
 * returned from this call, before any destroys it. `timeout` is for a non-blocking one. */
commpool_status commpool_communicator_deregister(void* communicator, double timeout);

/* Says that it has been destroyed or aborted. No group calls it again. From NCCL 2.29.7 on, the
 * abandoned slabs that it held go back. An older NCCL holds them until the process exits. */
void commpool_communicator_ended(void* communicator);

/* ---- Buffers ---- */

void* commpool_buffer_data(const commpool_buffer* buffer);
uint64_t commpool_buffer_size(const commpool_buffer* buffer);
/* Which slab the buffer is in (a group numbers its slabs from 1; 0 for a shared one), and where in
 * that slab. */
uint64_t commpool_buffer_slab(const commpool_buffer* buffer);
uint64_t commpool_buffer_offset(const commpool_buffer* buffer);

/* Whether an operator has asked for the buffer's slab back. A holder hears within a second. */
commpool_status commpool_buffer_revoked(const commpool_buffer* buffer, int32_t* revoked);

/* Notes that the buffer is also used on `stream`. Its memory's next user will wait for all the work
 * that is on that stream when the buffer is released. */
commpool_status commpool_buffer_record_stream(commpool_buffer* buffer, void* stream);

/* The same, and also makes `stream` wait for the work that is now on the buffer's own stream. */
commpool_status commpool_buffer_hand_to_stream(commpool_buffer* buffer, void* stream);

/* Says that the buffer's last use is the work that is now on `stream`, and that this work follows
 * all its other uses. Its memory's next user will wait for just that, however late the buffer is
 * released, and on whichever stream. The contents are undefined from here on. For a named buffer or
 * a parcel it is the same as commpool_buffer_record_stream. */
commpool_status commpool_buffer_end_use(commpool_buffer* buffer, void* stream);

/* Frees the handle and returns the memory to the group. Its next user will wait for the work that
 * is now on `stream`, on the stream it was acquired on and on the recorded ones. Cannot fail, and
 * does not wait, unless the group is closed and this gives a slab back.
 *
 * The next user of a named buffer or a parcel is another process, so for those this call itself
 * waits for the streams. If they take more than 300 s the memory stays held. */
void commpool_buffer_release(commpool_buffer* buffer, void* stream);

/* ---- Claims ---- */

/* Room in a pool for memory that its holder allocates elsewhere, such as weights or a KV cache. */
typedef struct commpool_claim commpool_claim;

/* Waits up to `timeout` for `size` bytes of room, and holds them until the claim is released or the
 * process dies. On a GPU, the pool's idle slabs have been freed when it returns. It creates no CUDA
 * context. `job` is for operators, and NULL means the session's.
 *
 * Claim all that a turn needs at once: two jobs that each hold a part can wait for each other. */
commpool_status commpool_session_claim(commpool_session* session, const char* device, uint64_t size,
                                       const char* job, double timeout, commpool_claim** claim);

/* The same for a job of several ranks: each gets its claim on the group's device, or none does, so
 * two such jobs cannot each hold a part. `size` may differ between ranks. A suspended group waits
 * for its slabs' room too, and resumes; after a failure it is still suspended. The claim may
 * outlive the group. Collective. */
commpool_status commpool_group_claim(commpool_group* group, uint64_t size, double timeout,
                                     commpool_claim** claim);

/* Gives the claim a new size. Growing waits up to `timeout` for the difference, and after a failure
 * the claim is as it was. Shrinking never waits: free the memory first. A second call while one
 * is in progress fails with COMMPOOL_FAILED_PRECONDITION. */
commpool_status commpool_claim_resize(commpool_claim* claim, uint64_t size, double timeout);

/* Makes commpool_claim_resize fail, also on another thread. The room stays until the release. */
void commpool_claim_close(commpool_claim* claim);

/* As commpool_buffer_revoked. */
commpool_status commpool_claim_revoked(const commpool_claim* claim, int32_t* revoked);

/* Frees the handle and gives the room back. Free the memory that it stood for first. */
void commpool_claim_release(commpool_claim* claim);

/* ---- Regions ---- */

/* Addresses on one device whose memory can go away and come back. It is made of chunks of one size,
 * which it leases as its buffers need them and gives back as they empty.
 *
 * Whichever call fails, and whichever other process dies, no byte that it was told to keep is lost,
 * and the call can be made again. A call that waits for room does not hold up those that need none.
 * Otherwise calls run one at a time: one waits up to its `timeout` for another thread's, or 10 s if
 * it has none. With none, a suspend or a resume behind another's wait for room fails with
 * COMMPOOL_OUT_OF_MEMORY.
 *
 * NCCL knows a registration by its address, and would go on using the old memory. So deregister a
 * region's memory before a suspend, and capture collectives on it with NCCL_GRAPH_REGISTER=0. */
typedef struct commpool_region commpool_region;

typedef struct commpool_region_options {
  size_t struct_size;
  const char* name;   /* For operators. Required. */
  const char* device; /* "cpu" or "cuda:N". NULL means "cpu". */
  const char* job;    /* For operators. NULL means the session's. */
  /* Nonzero: a suspend copies nothing, and the region comes back as zeros. */
  int32_t discard;
  /* Nonzero: a buffer does not change after its first suspend. Its host copy is then made once, and
   * stays leased while the region is resident. Tell it of a later write, with
   * commpool_region_changed, or that is lost. */
  int32_t frozen;
  /* Nonzero: releasing a buffer never waits for the GPU, which would break another thread's
   * capture. Its chunks then go back at commpool_region_trim, or at the next allocation or suspend.
   */
  int32_t trimmed_by_caller;
} commpool_region_options;

/* Opens a region that holds no memory yet. */
commpool_status commpool_region_open(commpool_session* session,
                                     const commpool_region_options* options,
                                     commpool_region** region);

/* Hands out `size` bytes, aligned to 512, with undefined contents, for use on any stream. Waits up
 * to `timeout` if it needs more chunks. Fails while the region is suspended, or `stream` is
 * capturing.
 *
 * Before released memory is used again or goes back, the host waits for all this process's work on
 * the GPU, as cudaFree does. A release on a stream that is capturing leaves that to a later call.
 */
commpool_status commpool_region_allocate(commpool_region* region, uint64_t size, void* stream,
                                         double timeout, commpool_buffer** buffer);

/* The same for an allocator that cuts up its own segments. It counts among the 64 of
 * commpool_group_allocator. GPU regions only. */
commpool_status commpool_region_allocator(commpool_region* region, commpool_allocator* allocator);

typedef enum commpool_keep {
  COMMPOOL_KEEP_AS_OPENED = 0,
  COMMPOOL_KEEP_YES = 1,
  COMMPOOL_KEEP_NO = 2
} commpool_keep;

/* Waits for this process's work on the GPU, then gives each chunk back, after copying its buffers
 * to the host pool if they are kept. A process that is waiting to resume gets each chunk's room at
 * once. Nothing may touch the buffers until the resume. `keep` is a commpool_keep. The bytes that a
 * host region keeps stay where they are, and stay leased. Suspending twice does nothing.
 *
 * It first waits up to `timeout` for room on the host, and changes nothing if there is none. After
 * a later failure it takes its chunks again if it can. If not it is suspended, and holds
 * the rest as a lazy turn would. */
commpool_status commpool_region_suspend(commpool_region* region, int32_t keep, double timeout);

/* Waits up to `timeout` until room for all its chunks is sure to come, and fills each as its room
 * does, at the same addresses. It fails if the timeout has passed and no room has come for a
 * second. It is then still suspended, and has parked its chunks again unless the host has no room
 * for them. Does nothing to a region that is not suspended. */
commpool_status commpool_region_resume(commpool_region* region, double timeout);

/* While `covered` is nonzero, the addresses of a suspended region all show one chunk of rubbish,
 * which is not leased. It is for code that must find them mapped for a moment, such as torch when
 * it registers every segment with a new communicator. */
commpool_status commpool_region_cover(commpool_region* region, int32_t covered);

/* If some chunks have no buffer, waits for this process's work on the GPU and gives them back. It
 * works on a region that is closed too. */
commpool_status commpool_region_trim(commpool_region* region);

typedef struct commpool_span {
  uint64_t address;
  uint64_t size;
} commpool_span;

/* Names parts of its buffers that the next suspend need not keep, such as the free blocks in
 * another allocator's segments. They must not overlap, and their contents are undefined after the
 * resume. The list lasts until the next such call, allocation, resume, or suspend that fails. */
commpool_status commpool_region_skip(commpool_region* region, const commpool_span* spans,
                                     size_t count);

/* Says that these bytes of a frozen region have been written, so the next suspend copies them. */
commpool_status commpool_region_changed(commpool_region* region, uint64_t address, uint64_t size);

/* The address of its first resident chunk at or after `start`, or 0 if there is none. */
commpool_status commpool_region_next_chunk(commpool_region* region, uint64_t start,
                                           uint64_t* address);

typedef struct commpool_region_stats {
  size_t struct_size;
  void* base; /* Its buffers all lie within `address_bytes` of this. */
  uint64_t address_bytes;
  uint64_t chunk_bytes;
  uint64_t size_bytes;     /* In all its chunks: what it leases while it is not suspended. */
  uint64_t resident_bytes; /* In those that are on its device now. */
  uint64_t parked_bytes;   /* In copies in the host pool. */
  uint64_t live_bytes;     /* In buffers and segments, at the sizes asked for. */
  uint64_t segment_bytes;  /* Of `live_bytes`, those that its allocator has handed out. */
  /* Of its latest suspend or resume: the wait for room, the time from then on, and the bytes. */
  double wait_seconds;
  double copy_seconds;
  uint64_t copied_bytes;
  int32_t suspended;
  int32_t revoked;       /* An operator has asked for its room back. */
  uint64_t unused_bytes; /* In chunks that commpool_region_trim would give back. */
  int32_t lazy;          /* It is suspended, and its resident chunks go when they are needed. */
  /* As commpool_turn_wanted, for all of the session's regions. It is up to a second old, since it
   * comes with the heartbeat and costs no call. */
  int32_t wanted;
} commpool_region_stats;

/* Never waits for a call in progress on another thread: it reports the state before that call. */
commpool_status commpool_region_get_stats(commpool_region* region, commpool_region_stats* stats);

/* Ends its waits, and makes later calls fail. Resident buffers stay valid, and their chunks go back
 * with them. If it is suspended, its host copies go, and its buffers can only be released. */
void commpool_region_close(commpool_region* region);

/* Closes the region, and frees the handle. */
void commpool_region_destroy(commpool_region* region);

/* ---- Turns ---- */

/* All that a job needs in order to run: regions, groups, and room for what it allocates besides.
 * Its parts begin as they were given, and can still be suspended and resumed one at a time. With a
 * group among them, taking and releasing are collective over the first group's ranks. A second call
 * while one of those is in progress fails. */
typedef struct commpool_turn commpool_turn;

/* All of the pool that this process does not hold otherwise. */
#define COMMPOOL_WHOLE_POOL UINT64_MAX

typedef struct commpool_turn_options {
  size_t struct_size;
  commpool_region* const* regions; /* They may be of other sessions of this process. */
  size_t region_count;
  commpool_group* const* groups;
  size_t group_count;
  /* Bytes to claim while the turn is held. Its regions grow into them if the pool is full, and
   * later takes then claim that much less. */
  uint64_t extra;
  const char* device; /* Where `extra` is. */
  const char* job;    /* For operators. NULL means that of the first group or region. */
  int32_t priority;   /* A higher one goes earlier in the queue. It takes no memory in use. */
  /* Nonzero: a release copies nothing. The regions' chunks stay until another process needs the
   * room, when a thread of the library gives up as many as that lacks. That holds while
   * the first take waits too, and if it fails, regions that began resident are left suspended. */
  int32_t lazy;
  /* In place of `extra`: all that the turn has of `device`, its parts included. Its regions grow
   * into the rest first, and shrink back into it. It may be COMMPOOL_WHOLE_POOL. */
  uint64_t size;
  /* Nonzero, with `extra` or `size`: it is never held together with another such turn. Two jobs of
   * several ranks that wait to grow could otherwise each hold what the other lacks. */
  int32_t sole;
} commpool_turn_options;

commpool_status commpool_turn_open(commpool_session* session, const commpool_turn_options* options,
                                   commpool_turn** turn);

/* Resumes the parts that are suspended and claims `extra`, in one wait for each device. It fails as
 * commpool_region_resume does, on every rank or on none. */
commpool_status commpool_turn_take(commpool_turn* turn, double timeout);

/* Suspends every part and gives up `extra`: free what that stood for first. If any rank has no room
 * on the host within `timeout`, nothing changes on any. Releasing twice does nothing. */
commpool_status commpool_turn_release(commpool_turn* turn, double timeout);

/* The same without meeting the other ranks, as after an error. Groups of several ranks stay. */
commpool_status commpool_turn_release_alone(commpool_turn* turn, double timeout);

/* Changes the `extra` or the `size` of later takes. The turn must have been opened with one. */
commpool_status commpool_turn_resize(commpool_turn* turn, uint64_t extra, uint64_t size);

/* Whether another process is waiting for room in a pool of the turn that this process holds some
 * of, or an operator has revoked some. It is not collective, so ranks can differ. It is 0 while the
 * daemon does not answer. */
commpool_status commpool_turn_wanted(commpool_turn* turn, int32_t* wanted);

/* As commpool_session_close. Any thread may call it. */
void commpool_turn_close(commpool_turn* turn);

/* Frees the handle, and gives up `extra`. The parts stay as they are. */
void commpool_turn_destroy(commpool_turn* turn);

/* ---- Named buffers ---- */

/* A name belongs to a pool and a tenant, and is also seen by tenants that an operator lets share
 * names. Each of these buffers is a slab of its own, which goes when its last hold does. */

/* Makes a buffer of `size` bytes, with undefined contents, that nobody else can open until it is
 * published. Waits up to `timeout` for room. If it is released first, or this process dies, nothing
 * is left of it, and those who wait to open it get COMMPOOL_UNAVAILABLE. */
commpool_status commpool_session_create(commpool_session* session, const char* device,
                                        const char* name, uint64_t size, double ttl, double timeout,
                                        commpool_buffer** buffer);

/* Waits for the work now on `stream` and on the buffer's recorded streams, then lets others open
 * it. Publishing is itself a hold, which outlives this process and ends, with the name, after the
 * buffer's `ttl` or at commpool_session_unlink. Publishing twice does nothing. */
commpool_status commpool_buffer_publish(commpool_buffer* buffer, void* stream);

/* Opens a published buffer for reading, waiting up to `timeout` for it to be. On the host a write
 * changes only this process's copy of the page; on a GPU it is a fault. */
commpool_status commpool_session_open(commpool_session* session, const char* device,
                                      const char* name, double timeout, commpool_buffer** buffer);

/* The same for a lease that an operator made with AcquireLease, and for writing too. */
commpool_status commpool_session_attach(commpool_session* session, const char* device,
                                        const char* name, double timeout, commpool_buffer** buffer);

/* Takes the name away, and ends the hold that publishing was. What is open stays valid. */
commpool_status commpool_session_unlink(commpool_session* session, const char* device,
                                        const char* name);

/* ---- Versions ---- */

/* A version is a named buffer that takes its name only at commpool_buffer_publish, from the version
 * that had it. So a reader gets the whole of one or of the other. An older version stays right for
 * as long as anyone holds it. commpool_session_unlink unpublishes the latest. */

/* As commpool_session_create, for the draft of a version. Until the session's handle is freed, it
 * holds the latest version that it has published, and keeps host memory mapped for the next. It
 * warns if another job that is still running publishes under the name.
 *
 * A version never expires while that session holds it, and `ttl` counts from then. With a `ttl` of
 * 0 it stays for 600 s more, but only for processes that were already running. */
commpool_status commpool_session_draft(commpool_session* session, const char* device,
                                       const char* name, uint64_t size, int64_t version, double ttl,
                                       double timeout, commpool_buffer** buffer);

/* Opens the draft of another session of this tenant, to write a part of it. `id` is from
 * commpool_buffer_version there. Only that session can publish it, and must first hear from the
 * others that their writes are done. `timeout` is how long to wait for the daemon. */
commpool_status commpool_session_join_draft(commpool_session* session, const char* device,
                                            const char* name, uint64_t id, double timeout,
                                            commpool_buffer** buffer);

/* As commpool_session_open, for the version that was published last, and touching no page. Unless
 * `newer_than` is NULL, it waits for one with a higher number. On the host, a child that is forked
 * meanwhile can read the memory too. */
commpool_status commpool_session_fetch(commpool_session* session, const char* device,
                                       const char* name, const int64_t* newer_than, double timeout,
                                       commpool_buffer** buffer);

/* The same with two more terms. Unless `after` is 0, it waits for another version than the one with
 * that stamp. A `pinnable` version on the host can be given to commpool_buffer_pin. The session
 * keeps it mapped and pinned for the later versions in the same memory. The first write to it by
 * the CPU unpins it, through a handler of SIGSEGV, and changes only this process's copy. */
commpool_status commpool_session_fetch_with(commpool_session* session, const char* device,
                                            const char* name, const int64_t* newer_than,
                                            uint64_t after, int32_t pinnable, double timeout,
                                            commpool_buffer** buffer);

/* What tells a version from every other, even from one with the same number. */
commpool_status commpool_buffer_stamp(commpool_buffer* buffer, uint64_t* stamp);

/* Pins the host memory of a named buffer, a draft, a sender's room or a pinnable version, so that
 * GPUs copy to and from it at full speed. `device` is one of those GPUs. Wait for the copies before
 * you publish, post or release the buffer. Pinning again costs nothing. If the driver refuses, it
 * warns and succeeds. */
commpool_status commpool_buffer_pin(commpool_buffer* buffer, const char* device);

/* The number of a version or a draft, and the id of its lease. Either may be NULL. */
commpool_status commpool_buffer_version(commpool_buffer* buffer, int64_t* version, uint64_t* id);

/* ---- Hand-offs ---- */

/* Streams any amount of data to a known number of readers through two reused buckets, in parcels.
 * Each parcel has a note, in host memory, that says what is in it. A bucket is reused only once
 * every reader has released every parcel in it. If one side dies or stops early the other gets
 * COMMPOOL_UNAVAILABLE. Once begun, a hand-off does not need the daemon. */
typedef struct commpool_sender commpool_sender;
typedef struct commpool_receiver commpool_receiver;

#define COMMPOOL_MAX_NOTE_BYTES 61440
#define COMMPOOL_MAX_READERS 256

/* Leases the buckets under `name` and waits for `readers` receivers, after which the name is free
 * again. A `bucket_bytes` of 0 means 256 MiB, or if that is less an eighth of the pool or a quarter
 * of its free room. `timeout`, which must be above 0, bounds this call and each later one. */
commpool_status commpool_sender_open(commpool_session* session, const char* device,
                                     const char* name, int32_t readers, uint64_t bucket_bytes,
                                     double timeout, commpool_sender** sender);

/* The most that a parcel can hold: what was asked, rounded up to the pool's granularity. */
uint64_t commpool_sender_bucket_bytes(const commpool_sender* sender);

/* The lowest that a reader gave to commpool_receiver_open_format. */
uint32_t commpool_sender_note_format(const commpool_sender* sender);

/* Waits for room for a parcel of at least `least` bytes. Fill as much of `room` as you like, post
 * it, and release it. */
commpool_status commpool_sender_next(commpool_sender* sender, uint64_t least,
                                     commpool_buffer** room);

/* Waits for the work now on `stream` and on the room's recorded streams, then hands the first
 * `size` bytes of the latest room, and a copy of the note, to every reader. */
commpool_status commpool_sender_post(commpool_sender* sender, commpool_buffer* room, uint64_t size,
                                     const void* note, size_t note_size, void* stream);

/* Says that there is no more, and waits until every reader has reached the end. */
commpool_status commpool_sender_finish(commpool_sender* sender);

/* As commpool_session_close. Any thread may call it. */
void commpool_sender_close(commpool_sender* sender);

/* Frees the handle. Before commpool_sender_finish, that is an error for the readers. */
void commpool_sender_destroy(commpool_sender* sender);

/* Waits for a sender of `name`. `timeout`, which must be above 0, bounds this call and each later
 * one. */
commpool_status commpool_receiver_open(commpool_session* session, const char* device,
                                       const char* name, double timeout,
                                       commpool_receiver** receiver);

/* The same, and tells the sender the newest format of notes that this reader knows, so that the two
 * can be of different releases. What a number means is up to them. The call above says 0. */
commpool_status commpool_receiver_open_format(commpool_session* session, const char* device,
                                              const char* name, uint32_t note_format,
                                              double timeout, commpool_receiver** receiver);

/* Waits for the next parcel, which is for reading and stays right until it is released. `note` is
 * valid until the next call. Once the sender has finished, `parcel` is set to NULL. */
commpool_status commpool_receiver_next(commpool_receiver* receiver, commpool_buffer** parcel,
                                       const void** note, size_t* note_size);

/* As commpool_session_close. Any thread may call it. */
void commpool_receiver_close(commpool_receiver* receiver);

/* Frees the handle. Before the end, that is an error for the sender. */
void commpool_receiver_destroy(commpool_receiver* receiver);

#ifdef __cplusplus
}
#endif

#endif /* COMMPOOL_COMMPOOL_H_ */
