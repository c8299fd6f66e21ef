/* Copies strided boxes from one buffer to another. Every byte of every batch passes through here.
 *
 * A box is some axes of runs. On its way a run may be un-shuffled or compared with its checksums,
 * and its elements may be converted. All of that happens in the first-level cache, so memory is
 * read once and written once.
 */
#include <stdlib.h>

#include "bytes.h"

enum { MOST_AXES = 72, STAGED_BYTES = 16384, STAGED_ELEMENTS = 2048, BOXES_AHEAD = 32 };

/* Consecutive values within an element, which are converted alike. */
typedef struct {
    int64_t source_offset, target_offset, count, from, to, swapped;
} Member;

typedef struct {
    Ints count, source_stride, target_stride;
} Axis;

typedef struct {
    int64_t axis_count;
    /* Whether the destination is best written past the caches. */
    int64_t streamed;
    /* Without members, elements are single bytes and stay as they are. */
    const Member *members;
    int64_t member_count, source_itemsize, target_itemsize;
    /* Each box lies in a frame: a chunk whose elements of this width are shuffled, or an entry of
     * the cache. An entry has rows of `frame_size` bytes at a `pitch`, and a checksum for each
     * piece of each row. `damaged` gets a byte for each box, and is null for anything but entries.
     */
    int64_t shuffle_width, key;
    uint8_t *damaged;
    Ints frame, frame_size, pitch, checksums, entry;
    Ints origin, target, run;
    Axis axes[];
} Copies;

typedef struct {
    const Copies *copies;
    const uint8_t *source;
    int64_t source_size;
    Status status;
    Fault *fault;
    /* The frame of the present box, and the piece of it that was checked last. */
    int64_t box, frame, frame_size, pitch, checksums, piece_at;
    uint64_t salt;
    uint32_t piece_sum;
    uint8_t piece[PIECE];
    /* The elements that wait to be converted together, and the runs that they go to. */
    uint8_t *staged, *converted;
    int64_t capacity, staged_count, pending_count;
    struct { uint8_t *to; int64_t count; } pending[STAGED_ELEMENTS];
} Copier;

uint32_t piece_keys[PIECE / 4];

__attribute__((constructor)) static void draw_piece_keys(void) {
    for (uint64_t at = 0; at < PIECE / 4; at++)
        piece_keys[at] = (uint32_t)scramble(at + 1);
}

/* Asks for the first lines of a run. The processor's own prefetcher takes over from there. */
INLINE void prefetch(const uint8_t *source, int64_t offset, int64_t size) {
    uintptr_t start = (uintptr_t)source + (uintptr_t)offset;
    uintptr_t last = start + (uintptr_t)least(size, 4 * LINE) - 1;
    for (uintptr_t line = start / LINE * LINE; size > 0 && last - line < 5 * LINE; line += LINE)
        __builtin_prefetch((const void *)line);
}

/* Asks for the piece in which a box of an entry of one row begins, and for its checksum. */
INLINE void prefetch_piece(const Copies *copies, const uint8_t *source, int64_t box) {
    uint64_t frame = int_at(&copies->frame, box);
    uint64_t piece = (int_at(&copies->origin, box) - frame) / PIECE;
    prefetch(source, (int64_t)(frame + piece * PIECE), PIECE);
    prefetch(source, (int64_t)(int_at(&copies->checksums, box) + 4 * piece), 1);
}

/* The bytes that are checked are those that are copied, whatever happens to the file meanwhile. */
static bool load_checked(Copier *self, uint8_t *to, int64_t offset, int64_t size, bool streaming) {
    int64_t frame = self->frame, row_size = self->frame_size, pitch = self->pitch;
    if (offset < frame || frame < 0 || pitch < row_size || row_size < 1 ||
        pitch > self->source_size)
        return false;
    int64_t row = offset - frame < pitch ? 0 : (offset - frame) / pitch;
    int64_t start = frame + row * pitch;
    int64_t at = offset - start, end = at + size, first = row * ((row_size + PIECE - 1) / PIECE);
    if (!within(start, row_size, self->source_size) || end > row_size ||
        !within(self->checksums, 4 * (first + (end + PIECE - 1) / PIECE), self->source_size))
        return false;
    const uint8_t *from = self->source + start;
    const uint8_t *checksums = self->source + self->checksums + 4 * first;
    uint64_t salt = self->salt + (uint64_t)first;
    for (int64_t part; at < end; to += part, at += part) {
        int64_t number = at / PIECE, piece = number * PIECE;
        uint32_t saved, found;
        memcpy(&saved, checksums + 4 * number, 4);
        if ((part = least(end, piece + PIECE) - at) == PIECE) {
            prefetch(from, at + 8 * PIECE, PIECE);
            found = streaming && (uintptr_t)to % LINE == 0
                        ? copy_piece(to, from + at, salt + number, true)
                        : copy_piece(to, from + at, salt + number, false);
        } else {
            if (self->piece_at != start + piece)
                self->piece_sum = take_piece(self->piece, from + piece,
                                             least(PIECE, row_size - piece), salt + number);
            self->piece_at = start + piece, found = self->piece_sum;
            copy_run(to, self->piece + (at - piece), part, streaming);
        }
        if (found != saved)
            return false;
    }
    return true;
}

INLINE void load(Copier *self, uint8_t *to, int64_t offset, int64_t size, bool streaming) {
    const Copies *copies = self->copies;
    if (copies->shuffle_width) {
        unshuffle(to, self->source + self->frame, self->frame_size, copies->shuffle_width,
                  offset - self->frame, size);
    } else if (!copies->damaged) {
        copy_run(to, self->source + offset, size, streaming);
    } else if (!load_checked(self, to, offset, size, streaming)) {
        memset(to, 0, size);
        copies->damaged[self->box] = true;
    }
}

static void convert_values(Copier *self, const Member *member, uint8_t *from, uint8_t *to,
                           int64_t count) {
    int64_t width = width_of(member->from);
    if (member->swapped)
        swap_bytes(from, count, width);
    if (member->from == BOOL) /* As in NumPy, any byte but zero is true. */
        for (int64_t at = 0; at < count; at++)
            from[at] = from[at] != 0;
    if (member->from == member->to) {
        memcpy(to, from, count * width);
    } else if (!cast(member->from, member->to, from, to, count) && self->status == DONE) {
        while (cast(member->from, member->to, from, to, 1))
            from += width;
        self->status = OUT_OF_RANGE, self->fault->at = member - self->copies->members;
        memcpy(self->fault->value, from, width);
    }
}

/* Converts the staged elements, a member at a time, and writes them to their runs. */
static void flush(Copier *self) {
    const Copies *copies = self->copies;
    int64_t count = self->staged_count;
    int64_t old = copies->source_itemsize, new = copies->target_itemsize;
    const Member *end = copies->members + copies->member_count;
    for (const Member *member = copies->members; member < end; member++) {
        uint8_t *from = self->staged + member->source_offset;
        uint8_t *to = self->converted + member->target_offset;
        int64_t from_width = width_of(member->from), to_width = width_of(member->to);
        if (member->from == RAW) {
            copy_runs(to, new, from, old, count, member->count, false);
        } else if (member->count * from_width == old && member->count * to_width == new) {
            convert_values(self, member, from, to, count * member->count);
        } else {
            long double values[STAGED_ELEMENTS], results[STAGED_ELEMENTS];
            for (int64_t at = 0; at < member->count; at++, from += from_width, to += to_width) {
                copy_runs((uint8_t *)values, from_width, from, old, count, from_width, false);
                convert_values(self, member, (uint8_t *)values, (uint8_t *)results, count);
                copy_runs(to, new, (uint8_t *)results, to_width, count, to_width, false);
            }
        }
    }
    const uint8_t *from = self->converted;
    for (int64_t at = 0; at < self->pending_count; at++) {
        int64_t size = self->pending[at].count * new;
        copy_run(self->pending[at].to, from, size, copies->streamed);
        from += size;
    }
    self->staged_count = self->pending_count = 0;
}

static void stage(Copier *self, uint8_t *to, int64_t offset, int64_t count) {
    int64_t old = self->copies->source_itemsize, new = self->copies->target_itemsize;
    while (count) {
        int64_t part = least(count, self->capacity - self->staged_count);
        int64_t last = self->pending_count - 1;
        load(self, self->staged + self->staged_count * old, offset, part * old, false);
        if (last >= 0 && self->pending[last].to + self->pending[last].count * new == to) {
            self->pending[last].count += part;
        } else {
            self->pending[last + 1].to = to, self->pending[last + 1].count = part;
            self->pending_count++;
        }
        to += part * new, offset += part * old, count -= part;
        if ((self->staged_count += part) == self->capacity)
            flush(self);
    }
}

/* The innermost axis of a box: so many runs. Those at `next` will follow. */
INLINE void copy_axis(Copier *self, uint8_t *to, int64_t to_stride, int64_t offset, int64_t stride,
                      int64_t count, int64_t run, int64_t next) {
    const Copies *copies = self->copies;
    bool streaming = copies->streamed;
    if (copies->members) {
        for (int64_t at = 0, elements = run / copies->source_itemsize; at < count; at++)
            stage(self, to + at * to_stride, offset + at * stride, elements);
    } else if (copies->shuffle_width || copies->damaged) {
        for (int64_t at = 0; at < count; at++)
            load(self, to + at * to_stride, offset + at * stride, run, streaming);
    } else if (stride >= LINE && next != offset) {
        for (int64_t at = 0; at < count; at++) {
            prefetch(self->source, (int64_t)((uint64_t)next + (uint64_t)(at * stride)), run);
            copy_run(to + at * to_stride, self->source + offset + at * stride, run, streaming);
        }
    } else {
        copy_runs(to, to_stride, self->source + offset, stride, count, run, streaming);
    }
}

static Status copy_box(Copier *self, int64_t next_box, uint8_t *destination,
                       int64_t destination_size) {
    const Copies *copies = self->copies;
    int64_t box = self->box, axes = 0, counts[MOST_AXES], reads[MOST_AXES], writes[MOST_AXES];
    int64_t origin = int_at(&copies->origin, box), target = int_at(&copies->target, box);
    int64_t run = int_at(&copies->run, box), written = run;
    if (run < copies->source_itemsize)
        return DONE;
    if (copies->members &&
        __builtin_mul_overflow(run / copies->source_itemsize, copies->target_itemsize, &written))
        return OUT_OF_BOUNDS;
    int64_t read_low = origin, read_high = origin, write_low = target, write_high = target;
    int64_t total = written;
    bool sane = true;
    for (const Axis *axis = copies->axes; axis < copies->axes + copies->axis_count; axis++) {
        if ((counts[axes] = int_at(&axis->count, box)) <= 0)
            return DONE;
        reads[axes] = int_at(&axis->source_stride, box);
        writes[axes] = int_at(&axis->target_stride, box);
        sane = sane && widen(&read_low, &read_high, counts[axes], reads[axes]) &&
               widen(&write_low, &write_high, counts[axes], writes[axes]) &&
               !__builtin_mul_overflow(total, counts[axes], &total);
        axes += counts[axes] > 1;
    }
    /* A box that writes more than the destination holds could take years, even within bounds. */
    if (!sane || total > destination_size || write_low < 0 ||
        !within(write_high, written, destination_size))
        return OUT_OF_BOUNDS;
    if (read_low < 0 || !within(read_high, run, self->source_size))
        return copies->damaged ? (copies->damaged[box] = true, DONE) : OUT_OF_BOUNDS;
    if (copies->shuffle_width || copies->damaged) {
        self->frame = int_at(&copies->frame, box);
        self->frame_size = int_at(&copies->frame_size, box);
        self->pitch = int_at(&copies->pitch, box);
        self->checksums = int_at(&copies->checksums, box);
        self->salt = salt_of(copies->key, int_at(&copies->entry, box), self->frame_size);
        self->piece_at = -1;
        if (copies->shuffle_width &&
            !(within(self->frame, self->frame_size, self->source_size) && read_low >= self->frame &&
              within(read_high - self->frame, run, self->frame_size)))
            return OUT_OF_BOUNDS;
    }
    if (!axes) {
        copy_axis(self, destination + target, 0, origin, 0, 1, run, origin);
        return DONE;
    }
    /* The outer axes count like the wheels of an odometer. */
    int64_t inner = axes - 1, wheels[MOST_AXES];
    memset(wheels, 0, axes * sizeof *wheels);
    for (int64_t axis = 0; axis >= 0;) {
        int64_t from = origin, to = target;
        for (axis = inner - 1; axis >= 0 && ++wheels[axis] == counts[axis]; axis--) {
            origin -= (counts[axis] - 1) * reads[axis], target -= (counts[axis] - 1) * writes[axis];
            wheels[axis] = 0;
        }
        if (axis >= 0)
            origin += reads[axis], target += writes[axis];
        copy_axis(self, destination + to, writes[inner], from, reads[inner], counts[inner], run,
                  axis < 0 ? next_box : origin);
    }
    return DONE;
}

/* The commonest copy: each box is one run, which stays as it is. With short runs the time goes into
 * waiting for memory, so this loop is kept short enough for many of those waits to overlap.
 */
static Status copy_plain(const Copies *copies, int64_t start, int64_t stop, const uint8_t *source,
                         int64_t source_size, uint8_t *destination, int64_t destination_size) {
    const Ints origins = copies->origin, targets = copies->target, runs = copies->run;
    const bool streamed = copies->streamed;
    for (int64_t box = start; box < stop; box++) {
        int64_t origin = int_at(&origins, box), target = int_at(&targets, box);
        int64_t run = int_at(&runs, box);
        if (box + BOXES_AHEAD < stop)
            prefetch(source, int_at(&origins, box + BOXES_AHEAD), run);
        if (run <= 0)
            continue;
        if (!within(origin, run, source_size) || !within(target, run, destination_size))
            return OUT_OF_BOUNDS;
        copy_runs(destination + target, 0, source + origin, 0, 1, run, streamed);
    }
    return DONE;
}

static bool members_fit(const Copies *copies) {
    bool fit = copies->source_itemsize > 0 && copies->target_itemsize > 0 &&
               copies->source_itemsize < INT32_MAX && copies->target_itemsize < INT32_MAX;
    const Member *end = copies->members + copies->member_count;
    for (const Member *member = copies->members; fit && member < end; member++)
        fit = within(member->from, 0, RAW) && within(member->to, 0, RAW) &&
              within(0, member->count, INT32_MAX) && (member->from == RAW) == (member->to == RAW) &&
              within(member->source_offset, member->count * width_of(member->from),
                     copies->source_itemsize) &&
              within(member->target_offset, member->count * width_of(member->to),
                     copies->target_itemsize);
    return fit;
}

/* Copies the boxes from `start` to before `stop`. Bytes that no member covers become zero. */
EXPORT Status copy_boxes(const Copies *copies, int64_t start, int64_t stop, const uint8_t *source,
                         int64_t source_size, uint8_t *destination, int64_t destination_size,
                         Fault *fault) {
    Copier self;
    self.copies = copies, self.source = source, self.source_size = source_size, self.fault = fault;
    self.status = DONE, self.staged = self.converted = NULL;
    self.staged_count = self.pending_count = 0;
    if (copies->axis_count > MOST_AXES || copies->shuffle_width < 0 ||
        (copies->members && !members_fit(copies)))
        return OUT_OF_BOUNDS;
    if (copies->members) {
        int64_t widest = -least(-copies->source_itemsize, -copies->target_itemsize);
        self.capacity = least(STAGED_ELEMENTS, (STAGED_BYTES + widest - 1) / widest);
        self.staged = malloc(self.capacity * copies->source_itemsize);
        self.converted = calloc(self.capacity, copies->target_itemsize);
        self.status = self.staged && self.converted ? DONE : NO_MEMORY;
    }
    bool plain =
        !(copies->axis_count || copies->members || copies->shuffle_width || copies->damaged);
    if (plain)
        self.status =
            copy_plain(copies, start, stop, source, source_size, destination, destination_size);
    for (self.box = start; !plain && self.box < stop && self.status == DONE; self.box++) {
        int64_t ahead = least(self.box + BOXES_AHEAD / 2, stop - 1);
        if (copies->damaged)
            prefetch_piece(copies, source, ahead);
        else
            prefetch(source, int_at(&copies->origin, ahead), int_at(&copies->run, ahead));
        int64_t next = int_at(&copies->origin, least(self.box + 1, stop - 1));
        if (copy_box(&self, next, destination, destination_size) != DONE)
            self.status = OUT_OF_BOUNDS;
    }
    if (self.staged_count && self.status == DONE)
        flush(&self);
    end_streaming();
    free(self.staged), free(self.converted);
    return self.status;
}

typedef struct {
    int64_t count, key;
    Ints start, row_size, rows, entry;
} DenseEntries;

/* Writes the checksums of entries whose rows lie without gaps, one entry's after another's. */
EXPORT Status sum_pieces(const DenseEntries *entries, const uint8_t *source, int64_t source_size,
                         uint32_t *checksums, int64_t room) {
    uint8_t piece[PIECE];
    for (int64_t at = 0; at < entries->count; at++) {
        int64_t start = int_at(&entries->start, at), size = int_at(&entries->row_size, at);
        uint64_t salt = salt_of(entries->key, int_at(&entries->entry, at), size);
        for (int64_t rows = size ? int_at(&entries->rows, at) : 0; rows > 0;
             rows--, start += size) {
            if (!within(start, size, source_size) || (room -= (size + PIECE - 1) / PIECE) < 0)
                return OUT_OF_BOUNDS;
            for (int64_t offset = 0; offset < size; offset += PIECE)
                *checksums++ =
                    take_piece(piece, source + start + offset, least(PIECE, size - offset), salt++);
        }
    }
    return DONE;
}
