/* Predicts ratings from the folder that stream.py publishes to, while a thread follows that folder.
 *
 * Each line of input has a user, a film and its genres, separated by tabs. The answer is the
 * version that was used, and the prediction. */
#include <pinion/serving.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <threads.h>

enum { WIDTH = 17, LINE_BYTES = 4096, POLL_NANOSECONDS = 2000000 };

static atomic_int stops;

static void check(int succeeded, const char* message) {
  if (!succeeded) {
    (void)fprintf(stderr, "%s\n", message != NULL ? message : pinion_serving_last_error());
    _Exit(1);
  }
}

/* After a failure, the reader serves the version that it had. */
static int follow(void* reader) {
  const struct timespec pause = {.tv_nsec = POLL_NANOSECONDS};
  while (!stops) {
    if (pinion_reader_refresh(reader, NULL, NULL) != PINION_OK) {
      (void)fprintf(stderr, "%s\n", pinion_serving_last_error());
    }
    (void)thrd_sleep(&pause, NULL);
  }
  return 0;
}

/* Removes the tabs, and returns the number of fields. */
static size_t split(char* line, int64_t* ends) {
  size_t count = 0;
  int64_t kept = 0;
  for (const char* letter = line; *letter != '\0'; ++letter) {
    if (*letter == '\t' || *letter == '\n') {
      ends[count++] = kept;
    } else {
      line[kept++] = *letter;
    }
  }
  return count;
}

/* The ids of the fields from `first` up to `last`. */
static PinionIds ids_of(const char* line, const int64_t* ends, size_t first, size_t last,
                        int64_t* own_ends) {
  const int64_t start = first > 0 ? ends[first - 1] : 0;
  for (size_t i = first; i < last; ++i) {
    own_ends[i - first] = ends[i] - start;
  }
  return (PinionIds){"str", line + start, own_ends, last - first};
}

static double predict(const PinionSnapshot* tables, char* line) {
  static int64_t ends[LINE_BYTES];
  static int64_t own_ends[LINE_BYTES];
  const size_t fields = split(line, ends);
  check(fields >= 2, "a line needs a user and a film, separated by a tab");
  float user[WIDTH];
  float film[WIDTH];
  float genres[WIDTH];
  PinionIds ids = ids_of(line, ends, 0, 1, own_ends);
  check(pinion_snapshot_lookup(tables, "users", &ids, user, sizeof(user)) == PINION_OK, NULL);
  ids = ids_of(line, ends, 1, 2, own_ends);
  check(pinion_snapshot_lookup(tables, "films", &ids, film, sizeof(film)) == PINION_OK, NULL);
  ids = ids_of(line, ends, 2, fields, own_ends);
  const int64_t offsets[] = {0, (int64_t)ids.count};
  const PinionBags bag = {.offsets = offsets, .count = 1};
  check(pinion_snapshot_pool(tables, "genres", &ids, &bag, genres, sizeof(genres)) == PINION_OK,
        NULL);

  double rating = (double)user[0] + film[0] + genres[0];
  for (int i = 1; i < WIDTH; ++i) {
    rating += user[i] * ((double)film[i] + genres[i]);
  }
  return rating;
}

int main(int count, char** arguments) {
  check(count == 2, "usage: live FOLDER");
  PinionReader* reader = NULL;
  check(pinion_reader_open(arguments[1], &reader) == PINION_OK, NULL);
  thrd_t follower = 0;
  check(thrd_create(&follower, follow, reader) == thrd_success, "cannot start a thread");
  char line[LINE_BYTES];
  while (fgets(line, sizeof(line), stdin) != NULL) {
    PinionSnapshot* tables = NULL; /* so that all three lookups see one version */
    check(pinion_reader_snapshot(reader, &tables) == PINION_OK, NULL);
    printf("%lld %.17g\n", (long long)pinion_snapshot_version(tables), predict(tables, line));
    check(fflush(stdout) == 0, "cannot answer");
    pinion_snapshot_free(tables);
  }
  stops = 1;
  (void)thrd_join(follower, NULL);
  pinion_reader_free(reader);
  return 0;
}
