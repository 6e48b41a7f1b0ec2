/* Usage: unit intact|damaged */
#include <stdio.h>
#include <string.h>

#include "frames.h"

int main(int argc, char **argv)
{
    struct frame frame = frame_make("hello");
    int is_damaged = argc > 1 && !strcmp(argv[1], "damaged");

    frame.text[0] ^= is_damaged;
    if (frame_is_intact(&frame) == is_damaged) {
        puts(is_damaged ? "the damage was not noticed" : "a good frame was refused");
        return 1;
    }
    return 0;
}
