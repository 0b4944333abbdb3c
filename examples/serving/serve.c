/* Predicts ratings from the files of export.py, and prints their error. Its input is the mean
 * rating, and then lines with a user, a film and a rating, separated by tabs. */
#include <math.h>
#include <pinion/c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WIDTH = 33, LINE_BYTES = 1024 };

static void check(int succeeded, const char* message) {
  if (!succeeded) {
    fputs(message != NULL ? message : pinion_last_error(), stderr);
    fputs("\n", stderr);
    _Exit(1);
  }
}

static PinionTable* open_table(const char* path) {
  PinionTable* table = NULL;
  check(pinion_table_load_file(path, /*verify=*/1, &table) == PINION_OK, NULL);
  return table;
}

/* Looks up the id that ends at the next tab, and returns what follows. An unknown id gives zeros.
 */
static const char* fetch(const PinionTable* table, const char* id, float* row) {
  const float zero = 0;
  const int64_t end = (int64_t)strcspn(id, "\t");
  check(id[end] == '\t', "a line needs a user, a film and a rating, separated by tabs");
  check(pinion_table_get(table, "str", id, &end, 1, &zero, row, WIDTH * sizeof(float)) == PINION_OK,
        NULL);
  return id + end + 1;
}

int main(void) {
  PinionTable* users = open_table("users.safetensors");
  PinionTable* films = open_table("films.safetensors");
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
  pinion_table_free(users);
  pinion_table_free(films);
  return 0;
}
