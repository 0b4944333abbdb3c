/* Predicts ratings from the files of export.py, and prints their error. Its input is the mean
 * rating, and then lines with a user, a film and a rating, separated by tabs. */
#include <math.h>
#include <pinion/serving.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WIDTH = 33, LINE_BYTES = 1024 };

static void check(int succeeded, const char* message) {
  if (!succeeded) {
    fputs(message != NULL ? message : pinion_serving_last_error(), stderr);
    fputs("\n", stderr);
    _Exit(1);
  }
}

static PinionSnapshot* open_table(const char* path) {
  PinionReader* reader = NULL;
  PinionSnapshot* table = NULL;
  check(pinion_reader_open(path, &reader) == PINION_OK, NULL);
  check(pinion_reader_snapshot(reader, &table) == PINION_OK, NULL);
  pinion_reader_free(reader);
  return table;
}

/* Looks up the id that ends at the next tab, and returns what follows. An unknown id gives zeros.
 */
static const char* fetch(const PinionSnapshot* table, const char* id, float* row) {
  const int64_t end = (int64_t)strcspn(id, "\t");
  check(id[end] == '\t', "a line needs a user, a film and a rating, separated by tabs");
  const PinionIds ids = {"str", id, &end, 1};
  check(pinion_snapshot_lookup(table, "", &ids, row, WIDTH * sizeof(float)) == PINION_OK, NULL);
  return id + end + 1;
}

int main(void) {
  PinionSnapshot* users = open_table("users.safetensors");
  PinionSnapshot* films = open_table("films.safetensors");
  char line[LINE_BYTES];
  check(fgets(line, sizeof(line), stdin) != NULL, "the input is empty");
  const double mean = strtod(line, NULL);
  double squares = 0;
  int count = 0;
  for (; fgets(line, sizeof(line), stdin) != NULL; ++count) {
    float user[WIDTH] = {0};
    float film[WIDTH] = {0};
    double error = mean - strtod(fetch(films, fetch(users, line, user), film), NULL);
    error += user[0] + film[0];
    for (int i = 1; i < WIDTH; ++i) {
      error += user[i] * film[i];
    }
    squares += error * error;
  }
  printf("served RMSE %.4f\n", sqrt(squares / count));
  pinion_snapshot_free(users);
  pinion_snapshot_free(films);
  return 0;
}
