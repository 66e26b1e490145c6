/* Counts and prints the failed checks of a C test program. */
#pragma once

#include <stdbool.h>
#include <stdio.h>

static int failures;

static void expect(bool holds, const char *what, int line) {
    if (holds) return;
    printf("line %d: %s\n", line, what);
    failures++;
}

#define EXPECT(condition) expect(condition, #condition, __LINE__)
