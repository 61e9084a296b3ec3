/* Repeats a step, and prints how many of its buffers came from the plan. */
#include <commpool/commpool.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static void Check(commpool_status status) {
  if (status == COMMPOOL_OK) return;
  puts(commpool_last_error());
  exit(1);
}

int main(void) {
  commpool_session* session = NULL;
  commpool_group* group = NULL;
  const commpool_group_options options = {.struct_size = sizeof options, .name = "steps"};
  Check(commpool_connect(NULL, &session));
  Check(commpool_group_open(session, &options, &group));
  for (int step = 0; step < 3; ++step) {
    commpool_buffer* buffer = NULL;
    Check(commpool_group_acquire(group, 4096, NULL, 0, &buffer));
    *(int*)commpool_buffer_data(buffer) = step;
    commpool_buffer_release(buffer, NULL);
    Check(commpool_group_mark_step(group));
  }
  commpool_stats stats = {.struct_size = sizeof stats};
  Check(commpool_group_stats(group, &stats));
  printf("%" PRIu64 "\n", stats.planned_acquires);
  commpool_group_destroy(group);
  commpool_session_destroy(session);
  return 0;
}
