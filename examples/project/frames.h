/* A message of fixed size with a checksum. */
#include <stdint.h>

struct frame {
    uint32_t checksum;
    char text[60];
};

struct frame frame_make(const char *text);
int frame_is_intact(const struct frame *frame);
