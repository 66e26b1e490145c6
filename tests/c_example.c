/* RMSNorm from C, with the header and the library of an installed package. */
#include <stdio.h>

#include "turbofan.h"

int main(void) {
    float x[2][4] = {{3, 0, 0, 0}, {1, -1, 1, -1}}, weight[4] = {1, 2, 3, 4}, y[2][4];
    const tfan_norm_fwd_params params = {
        .norm = {.shape = {.rows = 2, .cols = 4}, .weight = {.data = weight}, .eps = 1e-6f},
        .x = {.data = x, .dtype = TFAN_F32, .stride = {4}},
        .y = {.data = y, .dtype = TFAN_F32, .stride = {4}},
    };
    const tfan_device cpu = {.kind = TFAN_CPU};

    const tfan_status status = tfan_norm_fwd(&params, 1, &cpu);
    if (status.code != TFAN_OK) {
        puts(status.why);
        return 1;
    }
    for (int row = 0; row < 2; row++)
        printf("%.2f %.2f %.2f %.2f\n", y[row][0], y[row][1], y[row][2], y[row][3]);
    return 0;
}
