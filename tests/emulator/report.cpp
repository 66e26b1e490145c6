/* Says what went wrong and where, with source lines from addr2line. */
#include <cstdarg>
#include <cstdio>
#include <dlfcn.h>
#include <execinfo.h>
#include <map>
#include <sstream>

#include "machine.h"

namespace emulator {
namespace {

std::string text_of(const char *format, va_list values) {
    char buffer[1024];
    (void)vsnprintf(buffer, sizeof buffer, format, values);
    return buffer;
}

/* Lines of "function at file:line", from the innermost inlined function outwards. */
std::map<const void *, std::string> sources;

/* In one run of addr2line, which is slow to start. */
void look_up(const std::vector<const void *> &codes) {
    Dl_info own, library;
    if (!dladdr(&machine, &own)) return;
    std::string command = text("LD_PRELOAD= addr2line -Cfip -e '%s'", own.dli_fname);
    std::vector<std::string *> answers;
    for (const void *code : codes) {
        const auto [entry, is_new] = sources.try_emplace(code);
        if (!is_new || !dladdr(code, &library) || library.dli_fbase != own.dli_fbase) continue;
        command += text(" %tx", (const char *)code - (const char *)own.dli_fbase);
        answers.push_back(&entry->second);
    }
    FILE *output = answers.empty() ? nullptr : popen(command.c_str(), "r");
    if (!output) return;
    std::string line;
    size_t started = 0;
    for (int c; (c = fgetc(output)) != EOF;) {
        line += (char)c;
        if (c != '\n') continue;
        started += !line.starts_with(" (inlined by)");
        *answers.at(started - 1) += line;
        line.clear();
    }
    pclose(output);
}

const std::string &source_of(const void *code) {
    look_up({code});
    return sources[code];
}

std::string awaited_by(const Thread &thread) {
    if (thread.warp->meeting & bit(thread.lane))
        return text("the rest of the warp at %s", thread.collective->name);
    return thread.condition->describe(thread.subject, thread.value);
}

void describe_waits(Block &block, std::string &report) {
    std::map<std::string, std::string> waiters;
    for (const int index : Members{block.live_warps}) {
        Warp &warp = block.warps[index];
        std::map<std::string, LaneSet> lanes_by_wait;
        for (const int lane : Members{warp.alive})
            lanes_by_wait[awaited_by(warp.threads[lane]) + position_of(warp.threads[lane])] |=
                bit(lane);
        for (const auto &[wait, lanes] : lanes_by_wait)
            waiters[wait] += lanes == ALL_LANES ? text(" %d", index)
                                                : text(" %d (lanes %08lx)", index, (uint64_t)lanes);
    }
    for (const auto &[wait, warps] : waiters)
        report.append(text("\n  block %u, warps", block.index)).append(warps + ": " += wait);
}

[[noreturn]] void fail(const std::string &cause, const std::string &details) {
    machine.failure = cause;
    (void)fprintf(stderr, "emulated %s: %s%s\n", kernel_name(machine.launch.kernel).c_str(),
                  cause.c_str(), details.c_str());
    abandon_launch();
}

} // namespace

std::string text(const char *format, ...) {
    va_list values;
    va_start(values, format);
    std::string result = text_of(format, values);
    va_end(values);
    return result;
}

std::string position_of_caller() {
    void *frames[64];
    const int count = backtrace(frames, 64);
    std::string position;
    for (int i = 0; i < count; i++) {
        std::istringstream lines(source_of((char *)frames[i] - 1));
        for (std::string line; std::getline(lines, line);) {
            const size_t file = line.rfind("/kernels/");
            if (file == std::string::npos || line.find("/tests/emulator/") != std::string::npos)
                continue;
            position += position.empty() ? "\n      at " : " < ";
            const std::string place = line.substr(line.rfind('/') + 1);
            position += place.substr(0, place.find(' '));
        }
    }
    return position;
}

std::string kernel_name(const void *kernel) {
    std::string name = source_of(kernel);
    if (name.empty()) return text("kernel at %p", kernel);
    name.erase(name.rfind(" at "));
    if (const size_t outermost = name.rfind("(inlined by) "); outermost != std::string::npos)
        name.erase(0, outermost + sizeof "(inlined by)");
    return name;
}

/* A line for each kernel that has run. */
TFAN_API const char *emulator_launch_table() {
    std::vector<const void *> kernels;
    kernels.reserve(launches_by_kernel.size());
    for (const auto &[kernel, launches] : launches_by_kernel) kernels.push_back(kernel);
    look_up(kernels);
    static std::string table;
    table.clear();
    for (const auto &[kernel, launches] : launches_by_kernel)
        table += text("%7ld %s\n", launches, kernel_name(kernel).c_str());
    return table.c_str();
}

void fault(const char *format, ...) {
    va_list values;
    va_start(values, format);
    const std::string cause = text_of(format, values);
    va_end(values);
    std::string details;
    if (machine.block) details = text("\n  in block %u", machine.block->index);
    if (const Thread *thread = machine.thread)
        details +=
            text(", warp %d, lane %d", thread->warp->index, thread->lane) + position_of_caller();
    fail(cause, details);
}

void report_deadlock() {
    std::string report;
    for (Block &block : machine.sms) {
        if (!block.live_warps) continue;
        machine.block = &block;
        block.shared.make_current();
        describe_waits(block, report);
    }
    fail("deadlock", report);
}

} // namespace emulator

/* Kernels are compiled with -fsanitize=alignment, and this is all of its runtime that they need.
 * AMD's have the whole of UBSan. */
#ifndef __HIPCC__
extern "C" void __ubsan_handle_type_mismatch_v1_abort(void *, void *pointer) {
    emulator::fault("a load or store at %p is not aligned to its type", pointer);
}
#endif
