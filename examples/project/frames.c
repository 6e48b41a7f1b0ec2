#include "frames.h"

#include <stdio.h>

static uint32_t checksum(const struct frame *frame)
{
    uint32_t sum = 1;

    for (size_t i = 0; i < sizeof frame->text; i++)
        sum = sum * 31 + (unsigned char)frame->text[i];
    return sum;
}

struct frame frame_make(const char *text)
{
    struct frame frame = {0};

    snprintf(frame.text, sizeof frame.text, "%s", text);
    frame.checksum = checksum(&frame);
    return frame;
}

int frame_is_intact(const struct frame *frame)
{
    return frame->checksum == checksum(frame);
}
