#include "core/status.h"

#include <cstdarg>
#include <cstdio>

namespace standin {

static std::string format_list(const char *pattern, va_list arguments) {
    char text[1024];
    vsnprintf(text, sizeof text, pattern, arguments);
    va_end(arguments);
    return text;
}

std::string format(const char *pattern, ...) {
    va_list arguments;
    va_start(arguments, pattern);
    return format_list(pattern, arguments);
}

void refuse(int status, const char *pattern, ...) {
    va_list arguments;
    va_start(arguments, pattern);
    throw Refusal{status, format_list(pattern, arguments)};
}

}  // namespace standin
