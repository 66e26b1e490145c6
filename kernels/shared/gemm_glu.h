/* The GLU that follows a product whose kernel has no such epilogue. */
#pragma once

#include "glu.h"
#include "groups.h"

/* A forward has no `gradient`, and takes its weights for 1. All matrices but h are dense. */
typedef struct {
    tfan_groups groups;
    int rows, cols; /* y's */
    tfan_dtype dtype;
    glu_formula formula;
    const void *h, *gradient;
    int64_t h_stride;
    const float *weights;
    void *y, *dh; /* these three are optional; y is weighted */
    float *dweights;
} grouped_glu;

/* They are the first. */
SHARED_FN int rows_in_groups(const grouped_glu *job) {
    return rows_of_group(&job->groups, job->rows, (int)job->groups.count).first;
}
